"""What a stack must show before its checks begin: that it imports, is what was asked for, and starts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from packaging.version import Version

from stackproof.diagnose import nccl_log
from stackproof.diagnose.logs import causes_in
from stackproof.errors import BrokenStack, Halted
from stackproof.planning import deadlines
from stackproof.planning.plan import Pace
from stackproof.planning.settings import MIB, Settings
from stackproof.run.stack_runner import SURVEY_ENV, StackRunner, request_for
from stackproof.stacks import catalog
from stackproof.stacks.spec import Stack
from stackproof.store import Json, Note, SkipCause, StackFacts
from stackproof.store.writer import RunWriter
from stackproof.system import units
from stackproof_suites.api.registry import all_checks, why_not

ATTEMPTS = 3
# Sizes are never capped below this, where the bandwidth range begins.
LEAST_CAP_BYTES = 32 * MIB


def check_swap(stack: Stack, observed: Json) -> None:
    swap = catalog.resolve(stack).swap if stack.kind == "built" else None
    if swap and observed["nccl_linkage"] != "dynamic":
        raise BrokenStack(f"NCCL is linked statically into this torch, so {swap} cannot be swapped in")
    if swap and observed["nccl_loaded"] != Version(swap).base_version:
        raise BrokenStack(f"NCCL {swap} was installed, but {observed['nccl_loaded']} is loaded. Check LD_PRELOAD.")


def _of_node(facts: Json) -> Json:
    observed = facts["observed"]
    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(observed.get("gpu_names", [])).items())
    return {key: observed[key] for key in ("driver", "nccl_loaded")} | {
        "plugin": observed["fabric"]["plugin"],
        "gpus": gpus,
    }


def admit(runner: StackRunner, stack: Stack, settings: Settings, writer: RunWriter) -> None:
    """Wait for the supervisor's probe, and skip the checks that the stack cannot run."""
    facts = runner.supervisor.wait_until_ready()
    writer.add(
        StackFacts(
            stack=runner.name,
            observed=facts["observed"],
            nodes={n: _of_node(each) for n, each in facts["nodes"].items()},
        )
    )
    check_swap(stack, facts["observed"])
    runner.features = facts["features"]
    runner.pace = Pace(0, facts["import_s"], facts["can_fork"])
    if short := [name for name, each in facts["nodes"].items() if each["features"]["gpus"] < len(settings.gpus)]:
        raise Halted(f"Node {', '.join(short)} has fewer GPUs than the {len(settings.gpus)} of the first node")
    if runner.features["gpus"] != len(settings.gpus):
        raise BrokenStack(
            f"it sees {runner.features['gpus']} GPUs and was given {len(settings.gpus)}. "
            "Choose GPUs with --gpus, not with CUDA_VISIBLE_DEVICES in the stack."
        )
    if not facts["can_fork"]:
        text = f"Importing {runner.name} starts CUDA, so its trials, and all timed start-ups, use fresh interpreters."
        writer.add(Note(text=text))
    for check in settings.checks:
        if reason := why_not(check, runner.features, settings.on_one_node if check.one_node else settings.per_node):
            runner.skip(check.name, SkipCause.UNSUPPORTED, reason)
    if settings.shared_gpu and not runner.features["can_share_gpu"]:
        runner.retired = (SkipCause.UNSUPPORTED, "needs a GPU per rank, as NCCL before 2.5.6 cannot share one")


def calibrate(runner: StackRunner, settings: Settings, writer: RunWriter) -> None:
    """One start that is not timed against anything, and from which the deadlines derive."""
    failures = 0
    while True:
        result = runner.plain_start()
        trial = result["trials"][0]
        runner.record_start(result)
        if trial["outcome"] != "ok":
            # A failure counts even here: it may be the one start in ten that goes wrong.
            runner.record(trial | {"round": -1, "notes": [*trial["notes"], "this was the stack's first start"]})
            failures += 1
            runner.after_kill("the first start")
        if trial["outcome"] not in ("error", "crash"):
            break
        if failures == ATTEMPTS:
            logs = [rank["log"] + rank["nccl_log"] for rank in trial["evidence"]["ranks"]]
            writer.log(runner.name, "first-start", "\n".join(logs))
            raise BrokenStack(f"a plain start fails in {trial['phase']}: {trial['message']}")
    runner.healthy = trial["outcome"] == "ok"
    runner.grace = not result["hung"]
    phases_s = {} if result["hung"] else trial["phases_s"]
    runner.deadlines_s = deadlines.derive(settings.device, phases_s, runner.pace.import_s)
    start_s = sum(seconds for phase, seconds in phases_s.items() if runner.pace.can_fork or phase != "import")
    context_s = phases_s.get("import", 0) if runner.pace.can_fork else 0  # a forked rank has nothing to import
    runner.pace = replace(runner.pace, start_s=start_s, context_s=context_s)
    writer.add(StackFacts(stack=runner.name, deadlines_s=runner.deadlines_s))


def _bytes_per_s(trials: Sequence[Json]) -> float | None:
    """That of the slowest collective, each at the largest size that it reached."""
    rates = []
    for samples in (trial["samples"] for trial in trials if trial["samples"]):
        size = max(sample["bytes"] for sample in samples)
        time_us = max(min(sample["times_us"]) for sample in samples if sample["bytes"] == size)
        rates.append(size / max(time_us, 1e-3) * 1e6)
    return min(rates, default=None)


def survey(runner: StackRunner, settings: Settings, writer: RunWriter) -> None:
    """A few calls per size with NCCL's logging on, which would spoil a timed launch. They also give the bandwidth."""
    checks = [check for check in settings.checks if check.name in settings.swept and runner.can_run(check)]
    if not checks and any(check.name == "bench/nccl_tests" and runner.can_run(check) for check in settings.checks):
        checks = [all_checks()["bench/all_reduce"]]
    if not checks:
        return
    params = settings.params()
    params["sweeps"] = {c.name: [settings.sweeps(c.name.removeprefix("bench/"))[0] | {"modes": []}] for c in checks}
    if not settings.sizes:
        params["stop"] = {"from_bytes": LEAST_CAP_BYTES, "call_s": settings.profile.call_limit_s}
    result = runner.unjudged(request_for(checks, settings, {}), params=params, env=SURVEY_ENV, keep_nccl_log=True)
    runner.record_start(result)
    writer.log(runner.name, "nccl", result["nccl_log"])
    causes = {"causes": [cause.as_json() for cause in causes_in([result["nccl_log"]])]}
    writer.add(StackFacts(stack=runner.name, nccl_choices=nccl_log.choices(result["nccl_log"]) | causes))
    runner.pace = replace(runner.pace, bytes_per_s=_bytes_per_s(result["trials"]))
    for trial in result["trials"]:
        if trial["outcome"] not in ("ok", "skipped"):
            runner.record(trial | {"round": -1, "samples": []})
            runner.after_kill(trial["check"])


def cap_sizes(runners: Sequence[StackRunner], settings: Settings, writer: RunWriter) -> None:
    """End the profile's sizes where one call would take too long on the slowest stack. --sizes is left as it is."""
    if writer.run.plan:  # a resumed run keeps its sizes
        settings.largest_bytes = writer.run.plan.largest_bytes
        return
    rates = [runner.pace.bytes_per_s for runner in runners if runner.pace.bytes_per_s]
    if settings.sizes or not rates:
        return
    fits = int(min(rates) * settings.profile.call_limit_s)
    largest = max(1 << max(fits.bit_length() - 1, 0), LEAST_CAP_BYTES)
    if largest < settings.sweeps("all_reduce")[0]["sizes"][-1]:
        settings.largest_bytes = largest
        text = (
            f"Sizes stop at {units.show_bytes(largest)}, as a larger call would take over "
            f"{units.show_seconds(settings.profile.call_limit_s)} on this host. --sizes goes further."
        )
        writer.add(Note(text=text))
