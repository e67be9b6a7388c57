"""`stackproof matrix`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stackproof import hardware, units
from stackproof.cli import dry_run as preview
from stackproof.cli import options, output
from stackproof.judge import summary
from stackproof.progress import Progress
from stackproof.redact import Redactor
from stackproof.run import matrix as run_matrix
from stackproof.runtimes import choose
from stackproof.settings import Settings, select_checks
from stackproof.stacks.select import select
from stackproof.store import Note, Recorder

OWN_STACKS = "To compare your own stacks, with the one you use now first:\n  nox -s matrix -- image:CURRENT ngc:25.06"


class Device(StrEnum):
    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"


class Network(StrEnum):
    auto = "auto"
    none = "none"
    host = "host"


class ProfileName(StrEnum):
    quick = "quick"
    standard = "standard"
    soak = "soak"


def matrix(
    stacks: options.Stacks = None,
    config_file: options.ConfigFile = None,
    runtime: options.Runtime = options.RuntimeName.auto,
    device: Annotated[Device, typer.Option(help="auto picks CPU only on a host with no NVIDIA GPU.")] = Device.auto,
    ranks: Annotated[
        str | None, typer.Option(metavar="N[,N...]", help="Default: one per GPU, or 2. Benchmarks run on each count.")
    ] = None,
    gpus: Annotated[str | None, typer.Option(metavar="4,5,6,7", help="The GPUs to use. Default: all.")] = None,
    allow_busy: Annotated[bool, typer.Option("--allow-busy", help="Use GPUs that others are using.")] = False,
    profile: Annotated[ProfileName | None, typer.Option(help="Default: standard on GPUs, quick on CPU.")] = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Time per stack, like 20m or 2h.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Run only these checks. Repeatable.")] = None,
    trials: Annotated[int | None, typer.Option(min=1, help="Trials of each check, whatever the budget.")] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="Launches of the benchmarks, in place of --trials.")] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="torch's timeout in init and hazard checks.")
    ] = None,
    sizes: Annotated[
        str | None, typer.Option(metavar="LIST", help="Message sizes, like 1M,64M, or 8:1G for doublings.")
    ] = None,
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
    )
    selection = select(stacks or [], config, settings.gpus, control)
    options.check_writable(results, "--results")
    options.check_writable(reports, "--reports")
    choice = choose.choose(selection.stacks, runtime, config)
    manifest = run_matrix.manifest(selection, settings, strict)
    redactor = Redactor([{"index": config.torch_index or ""}, *(stack.env for stack in selection.stacks)])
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
    recorder = Recorder(results, manifest, redactor)
    for text in (choice.why, *selection.notes):
        recorder.add(Note(text=text))
    output.say_selection(selection, choice, progress)
    with progress.live():
        run_matrix.Matrix(selection, choice, settings, recorder, progress).run(allow_busy)
    output.finish(recorder.run, reports, as_json, OWN_STACKS if not stacks and not config_file else "")
