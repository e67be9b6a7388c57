"""What `--dry-run` prints."""

import json
import shutil
import textwrap

import yaml

from stackproof.app.preview import DryRun, Preview
from stackproof.planning.costs import TYPICAL_PACE
from stackproof.planning.settings import Settings
from stackproof.planning.workloads import DEFAULT_LIMIT_S
from stackproof.report.words import estimates
from stackproof.system import units


def _wrapped(text: str) -> list[str]:
    width = shutil.get_terminal_size().columns
    return textwrap.wrap(text, width, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _check_lines(document: DryRun, settings: Settings) -> list[str]:
    lines = ["", f"Checks on {settings.ranks} ranks, {settings.profile_name} profile, with the trials planned:"]
    lines += _wrapped(
        " ".join(f"{planned.check}({planned.trials})" for planned in document.checks if planned.trials is not None)
    )
    if not document.checks:
        lines.append("  None of the chosen checks can run on this hardware.")
    others = [planned.check for planned in document.checks if planned.trials is None]
    if others:
        lines += _wrapped("Only in a stack that has what they need: " + " ".join(others))
    for workload in document.workloads:
        length = f"to its end, or to the limit of {units.show_seconds(DEFAULT_LIMIT_S)} that --for changes"
        if workload.for_s:
            length = f"for at most {units.show_seconds(workload.for_s)}"
        lines += ["", f"Each launch of {workload.check} runs {length}:", f"  {workload.command}"]
    return lines


def _time_to_run(preview: Preview, settings: Settings) -> str:
    length = estimates.length(preview.checks_s, preview.workload_launches)
    if preview.document.run_time == "known":
        return f"{length}, which --budget sets"
    if preview.workload_launches:
        return f"unknown, as it depends on your job. The run is {length}"
    start = units.show_seconds(TYPICAL_PACE[settings.device].start_s)
    return f"unknown until this host has made a start. At {start} a start it would be {length}"


def _estimate_lines(preview: Preview) -> list[str]:
    document = preview.document
    build = f"{units.show_seconds(document.estimated_build_s)} to build" if preview.needs else "nothing to build"
    lines = ["", f"Estimated disk: {units.show_gb(document.estimated_disk_bytes)}", f"Estimated time: {build}"]
    if preview.settings:
        lines.append(f"Time to run: {_time_to_run(preview, preview.settings)}.")
    return lines


def _lines(preview: Preview) -> list[str]:
    document = preview.document
    lines = [document.warning] if document.warning else []
    lines += [document.runtime, *preview.notes, "", "Stacks, the baseline first:"]
    lines += [f"  {stack.name}  ({stack.made_of}; {stack.runtime})" for stack in document.stacks]
    lines += [f"  Left out: {entry.name}. {entry.reason}" for entry in document.left_out]
    if preview.settings:
        lines += _check_lines(document, preview.settings)
    if document.releases:
        lines += ["", "Releases to halve, from good to bad. The estimates below are for the two ends alone:"]
        lines += [f"  {component}: {', '.join(releases)}" for component, releases in document.releases.items()]
    if document.commands:
        lines += ["", "Commands, with capitals for what is known only once they run:", *document.commands]
    if document.manifests:
        text = yaml.safe_dump_all(document.manifests, sort_keys=False, explicit_start=True, width=120)
        lines += ["", "Manifests, with capitals for what is known only once they run:", text.rstrip()]
    return lines + _estimate_lines(preview)


def show(preview: Preview, as_json: bool) -> None:
    """Print the preview, and then refuse it if the disk is too small."""
    if as_json:
        absent = None if preview.document.releases else {"releases"}
        print(json.dumps(preview.document.model_dump(by_alias=True, exclude=absent), indent=1))
    else:
        print("\n".join(_lines(preview)))
    preview.check_disk()
