import argparse
import subprocess
import sys
from pathlib import Path

from releases import page, versions
from releases.calibrate import calibrate
from releases.results import Results
from stackproof.errors import BrokenStack, UsageError
from stackproof.planning.settings import select_checks
from stackproof.stacks import catalog, spec
from stackproof.system import interrupts

COLUMNS = ("torch", "On", "Ok", "Hazards", "Skipped", "Known defect", "Unexplained", "Defects")


def read_arguments():
    parser = argparse.ArgumentParser("nox -s releases --", description="Run every check on releases of torch.")
    parser.add_argument("versions", nargs="*", help="Default: the last patch of each minor release from 2.1.")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="Only the CPU, or only the pretend GPUs.")
    parser.add_argument("--again", action="append", default=[], metavar="GLOB", help="Run these though settled.")
    parser.add_argument("--only", action="append", default=[], metavar="GLOB", help="Run and count only these.")
    parser.add_argument("--table", action="store_true", help="Run nothing, and show what is stored.")
    parser.add_argument("--results", type=Path, default=Path("results/releases"), metavar="DIR")
    return parser.parse_args()


def results_of(version, arguments):
    devices = [device for device in versions.devices(version) if arguments.device in (None, device)]
    chosen = [check.name for check in select_checks(arguments.only)]
    folder = arguments.results.absolute()
    return [Results(version, device, folder / f"{version}-{device}", chosen) for device in devices]


def run_what_is_open(version, results, again):
    work = [(each, list(dict.fromkeys([*each.open_checks(), *again]))) for each in results]
    work = [(each, checks) for each, checks in work if checks or each.open_proofs()]
    try:
        if work:
            calibrate(version, work)
    except (BrokenStack, UsageError, subprocess.SubprocessError) as error:
        print(f"torch {version} could not be run: {error}", flush=True)


def show(results):
    """Returns whether anything is unexplained."""
    for cells in (COLUMNS, ["---"] * len(COLUMNS), *(each.row() for each in results)):
        print("|", " | ".join(cells), "|")
    problems = [f"{each.version} on {each.device}, {line}" for each in results for line in each.problems()]
    print("", *problems or ["No failure is unexplained."], sep="\n")
    return bool(problems)


def main():
    arguments = read_arguments()
    page.PATH.write_text(page.text())
    chosen = [catalog.resolve(spec.parse(f"torch={each}")).torch for each in arguments.versions]
    again = [check.name for check in select_checks(arguments.again)] if arguments.again else []
    by_version = {version: results_of(version, arguments) for version in chosen or versions.last_patches()}
    for version, results in by_version.items():
        if not arguments.table:
            run_what_is_open(version, results, again)
    return show([each for results in by_version.values() for each in results])


if __name__ == "__main__":
    interrupts.treat_termination_as_interrupt()
    try:
        sys.exit(int(main()))
    except UsageError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from here.")
