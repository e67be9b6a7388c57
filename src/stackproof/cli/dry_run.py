"""What `--dry-run` prints."""

import json
import shlex
import shutil
import textwrap

from stackproof.planning import plan
from stackproof.planning.settings import Settings
from stackproof.runtimes.choose import RuntimeSelection
from stackproof.stacks import catalog
from stackproof.stacks.select import Selection
from stackproof.stacks.spec import Stack
from stackproof.store import Json
from stackproof.system import units
from stackproof.system.redact import Redactor
from stackproof_suites.api.registry import why_not

# Only the host is known before a stack is probed, so it is taken to have whatever is not an extra.
_LIKELY_FEATURES = {"can_share_gpu": True, "device_id": True, "torchrun": True}


def _stack(stack: Stack, choice: RuntimeSelection) -> Json:
    what = stack.ref
    if stack.kind == "built":
        build = catalog.resolve(stack)
        what = (
            f"torch {build.torch}, CUDA {build.cuda or 'as built'}, NCCL {build.swap or 'bundled'}, index {build.index}"
        )
    return {
        "name": stack.name,
        "runtime": "in place" if stack.kind == "python" else choice.runtimes[stack.name].name,
        "is": what,
    }


def _checks(settings: Settings, stacks: int) -> tuple[list[Json], float]:
    features = _LIKELY_FEATURES | {"gpus": len(settings.gpus), "across_nodes": settings.nodes > 1}
    likely = [check for check in settings.checks if not why_not(check, features, settings.on_one_node)]
    pace = plan.TYPICAL_PACE[settings.device]
    items = plan.forecast(likely, settings, pace, settings.budget_s)
    trials = {check.name: item.trials for item in items for check in item.checks}
    checks_s = sum(plan.round_s(item, settings, pace) * item.rounds for item in items)
    seconds = stacks * (checks_s + pace.start_s + pace.import_s)
    return [{"check": check.name, "trials": trials.get(check.name)} for check in settings.checks], seconds


def _commands(selection: Selection, choice: RuntimeSelection, gpus: bool) -> list[str]:
    if not (slurm := choice.slurm):
        return []
    own = [slurm.commands(stack, gpus) for stack in selection.stacks]
    converting = [command for commands in own for command in commands[:-1]]
    allocating = [] if slurm.allocation.inside else [slurm.allocation.salloc()]
    return list(map(shlex.join, [*converting, *allocating, *(commands[-1] for commands in own if commands)]))


def show(
    selection: Selection,
    choice: RuntimeSelection,
    settings: Settings | None,
    warning: str | None,
    redactor: Redactor,
    as_json: bool,
    releases: dict[str, list[str]] | None = None,
) -> None:
    """`releases` are those that `bisect` may try, by component."""
    checks, run_s = _checks(settings, len(selection.stacks)) if settings else ([], 0)
    document = redactor.data(
        {
            "schema": 1,
            "dry_run": True,
            "warning": warning,
            "runtime": choice.why,
            "stacks": [_stack(stack, choice) for stack in selection.stacks],
            "left_out": [{"name": name, "reason": reason} for name, reason in selection.left_out.items()],
            "checks": checks,
            **({"releases": releases} if releases else {}),
            "commands": _commands(selection, choice, bool(settings and settings.gpus)),
            "estimated_disk_bytes": int(sum(need.disk_bytes for need in choice.needs)),
            "estimated_build_s": round(sum(need.seconds for need in choice.needs)),
            "estimated_run_s": round(run_s),
        }
    )
    if as_json:
        print(json.dumps(document, indent=1))
        return
    lines = [*filter(None, [warning, document["runtime"], *selection.notes]), "", "Stacks, the baseline first:"]
    lines += [f"  {stack['name']}  ({stack['is']}; {stack['runtime']})" for stack in document["stacks"]]
    lines += [f"  Left out: {entry['name']}. {entry['reason']}" for entry in document["left_out"]]
    if settings:
        lines += ["", f"Checks on {settings.ranks} ranks, {settings.profile_name} profile, with the trials planned:"]
        planned = [f"{entry['check']}({entry['trials']})" for entry in checks if entry["trials"] is not None]
        others = [entry["check"] for entry in checks if entry["trials"] is None]
        width = shutil.get_terminal_size().columns
        for text in filter(
            None, (" ".join(planned), others and "Only where the host and the stack allow: " + " ".join(others))
        ):
            lines += textwrap.wrap(
                str(text), width, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
            )
    if releases:
        lines += ["", "Releases to halve, from good to bad. The estimates below are for the two ends alone:"]
        lines += [f"  {component}: {', '.join(own)}" for component, own in document["releases"].items()]
    if document["commands"]:
        lines += ["", "Commands, with capitals for what is known only once they run:", *document["commands"]]
    building = f"{units.show_seconds(document['estimated_build_s'])} to build" if choice.needs else "nothing to build"
    lines += ["", f"Estimated disk: {units.show_gb(document['estimated_disk_bytes'])}"]
    lines += [f"Estimated time: {building}" + (f", {units.show_seconds(run_s)} to run" if settings else "")]
    print("\n".join(lines))
