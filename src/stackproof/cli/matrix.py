"""`stackproof matrix`."""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stackproof import doctor, hardware, units
from stackproof.cli import dry_run as preview
from stackproof.cli import options, output
from stackproof.doctor import gpus as on_gpus
from stackproof.judge import summary
from stackproof.progress import Progress
from stackproof.redact import Redactor
from stackproof.run import manifest as manifests
from stackproof.run import matrix as run_matrix
from stackproof.runtimes import choose
from stackproof.settings import Settings, select_checks
from stackproof.stacks.select import select
from stackproof.store import Note, Recorder

OWN_STACKS = "To compare your own stacks, with the one you use now first:\n  nox -s matrix -- image:CURRENT ngc:25.06"


class Network(StrEnum):
    auto = "auto"
    none = "none"
    host = "host"


def matrix(
    stacks: options.Stacks = None,
    config_file: options.ConfigFile = None,
    runtime: options.Runtime = options.RuntimeName.auto,
    device: options.Device = options.DeviceName.auto,
    ranks: options.Ranks = None,
    gpus: options.Gpus = None,
    allow_busy: options.AllowBusy = False,
    profile: options.Profile = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Time per stack, like 20m or 2h.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Run only these checks. Repeatable.")] = None,
    trials: options.Trials = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="Launches of the benchmarks, in place of --trials.")] = None,
    timeout: options.Timeout = None,
    tries: Annotated[
        list[str] | None, typer.Option("--try", metavar="VAR=VALUE", help="Try this first on a finding. Repeatable.")
    ] = None,
    experiment_budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="Per stack, or 0 for none. Default: half of --budget.")
    ] = None,
    sizes: options.Sizes = None,
    dtypes: Annotated[str | None, typer.Option(metavar="LIST", help="Of fp32, fp16 and bf16.")] = None,
    modes: Annotated[str | None, typer.Option(metavar="LIST", help="Of pipelined, blocking and graph.")] = None,
    threshold: options.Threshold = None,
    control: Annotated[bool, typer.Option("--control", help="Also run the baseline against itself.")] = False,
    strict: options.Strict = False,
    network: Annotated[Network | None, typer.Option(help="The containers' network; none is loopback only.")] = None,
    base_image: options.BaseImage = None,
    results: options.Results = Path("results"),
    reports: options.Reports = Path("reports"),
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
) -> None:
    """Build the stacks, run the checks, judge them and write the report."""
    config = options.load_config(config_file, base_image)
    if network:
        config.container = config.container.model_copy(update={"network": network.value})
    chosen = hardware.choose(device, gpus)
    counts = options.rank_counts(ranks, len(chosen))
    settings = Settings(
        checks=select_checks(only or []),
        gpus=chosen[: counts[-1]],
        rank_counts=counts,
        profile_name=str(profile or ("standard" if chosen else "quick")),
        rehearsal=device == "auto" and not chosen,
        budget=units.parse_seconds(budget) if budget else None,
        trials=trials,
        rounds=rounds,
        timeout_s=units.parse_seconds(timeout) if timeout else None,
        threshold=options.threshold(threshold or "5%"),
        sizes=options.sizes(sizes),
        dtypes=options.dtypes(dtypes),
        modes=options.modes(modes),
        tries=options.tries(tries or []),
        experiment_budget=units.parse_seconds(experiment_budget, or_zero=True) if experiment_budget else None,
    )
    selection = select(stacks or [], config, settings.gpus, control)
    options.check_writable(results, "--results")
    options.check_writable(reports, "--reports")
    choice = choose.choose(selection.stacks, runtime, config)
    manifest = manifests.for_matrix(selection, settings, strict)
    manifest.accepted = config.accept
    given: dict[str, object] = {
        "--config": config_file,
        "--runtime": runtime,
        "--base-image": base_image,
        "--network": network,
    }
    given |= {"--device": settings.device, "--gpus": gpus, "--ranks": ranks, "--profile": profile, "--timeout": timeout}
    manifest.options = options.repeated(
        given | {"--sizes": sizes, "--dtypes": dtypes, "--modes": modes, "--threshold": threshold}
    )
    redactor = Redactor(
        [{"index": config.torch_index or ""}, *(s.env for s in selection.stacks), *(t.env for t in settings.tries)]
    )
    progress = Progress(redactor)
    if dry_run:
        preview.show(selection, choice, settings, summary.warning(manifest), redactor, as_json)
    choose.check_disk(choice.needs)
    if dry_run:
        return
    if settings.gpus and not allow_busy:
        hardware.refuse_busy(settings.gpus)
    if warning := summary.warning(manifest):
        progress.say(warning, "bold yellow")
    lines = doctor.examine(selection.stacks, config, settings.gpus, choice.needs, on_gpus.found(settings.gpus))
    manifest.doctor = redactor.data([asdict(line) for line in lines])
    worrying = [
        line for line in manifest.doctor if line["status"] in ("warning", "failure") and line["check"] != "gpus"
    ]
    output.print_doctor(progress.console, worrying)
    recorder = Recorder(results, manifest, redactor)
    for text in (choice.why, *selection.notes):
        recorder.add(Note(text=text))
    output.say_selection(selection, choice, progress)
    with progress.live():
        run_matrix.Matrix(selection, choice, settings, recorder, progress).run(allow_busy)
    output.finish(recorder.run, reports, as_json, OWN_STACKS if not stacks and not config_file else "")
