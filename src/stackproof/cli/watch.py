"""`stackproof watch`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from stackproof.cli import options
from stackproof.errors import UsageError


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """click drops the `--`, so it is looked up again."""
    count = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    if not count:
        raise UsageError(
            "There is no command. Put it after --, as in `stackproof watch ngc:25.06 -- python train.py`. "
            "nox takes the first -- for itself, so there write `nox -s watch -- -- python train.py`."
        )
    return words[:-count], words[-count:]


def watch(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[STACK]... -- COMMAND", help="With no stack, it runs in the current environment."),
    ] = None,
    stall: Annotated[str, typer.Option(metavar="SECONDS", help="This long without progress is a hang.")] = "600",
    duration: Annotated[str | None, typer.Option("--for", metavar="SECONDS", help="End a healthy job as ok.")] = None,
    no_kill: Annotated[bool, typer.Option("--no-kill", help="Report a stall, and leave the job running.")] = False,
    mount: Annotated[
        list[str] | None, typer.Option(metavar="PATH[:TARGET][:ro]", help="Give containers a path. Repeatable.")
    ] = None,
    config_file: options.ConfigFile = None,
    runtime: options.Runtime = options.RuntimeName.auto,
    device: options.Device = options.DeviceName.auto,
    gpus: options.Gpus = None,
    base_image: options.BaseImage = None,
    results: options.Results = Path("results"),
    reports: options.Reports = Path("reports"),
    as_json: options.AsJson = False,
) -> None:
    """Run your own job, unedited, under the watchdog."""
    from stackproof.accelerators import nvidia
    from stackproof.cli import output, parse
    from stackproof.run import manifest as manifests
    from stackproof.run.watch import CHECK, Order, Watch
    from stackproof.runtimes import choose
    from stackproof.stacks.select import select
    from stackproof.stacks.spec import Stack
    from stackproof.store import GroupWords, Manifest, Note, Traits
    from stackproof.store.writer import RunWriter
    from stackproof.system import locks, redact, units
    from stackproof.system.progress import Progress

    named, command = _split(words or [])
    config = parse.load_config(config_file, base_image)
    mounts = [*config.container.mounts, *map(parse.mount, mount or [])]
    config.container = config.container.model_copy(update={"mounts": mounts, "network": "host"})
    chosen = nvidia.choose(device, gpus)
    # Launchers read numbers from this variable, so it stays as the user has it unless an option says otherwise.
    visible = "" if device == "cpu" else os.environ.get("CUDA_VISIBLE_DEVICES")
    order = Order(
        command, units.parse_seconds(stall), units.parse_seconds(duration) if duration else None, not no_kill, chosen
    )
    order.host_env = {"CUDA_VISIBLE_DEVICES": ",".join(str(gpu.index) for gpu in chosen) if gpus else visible}
    order.host_env |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpus else {}
    if named:
        stacks = select(named, config, chosen).stacks
    elif shutil.which(command[0]):
        stacks = [Stack("python", "", label="current", ref=sys.executable, env=config.env)]
    else:
        raise UsageError(f"There is no program {command[0]!r} on PATH. Activate its environment, or name a stack.")
    parse.check_writable(results, "--results")
    parse.check_writable(reports, "--reports")
    choice = choose.choose(stacks, runtime, config)
    choose.check_disk(choice.needs)
    given = {"--stall": stall, "--for": duration, "--config": config_file, "--runtime": runtime, "--device": device}
    manifest = Manifest(
        source="watch",
        device="cuda" if chosen else "cpu",
        ranks=0,
        host=manifests.describe_host(chosen),
        stacks=manifests.entries(stacks),
        checks={CHECK: "Your own job"},
        traits={CHECK: Traits(own_job=True)},
        groups={"watch": GroupWords(title="Your own job", noun="job")},
        accepted=config.accept,
        command=redact.masked_command(command),
        options=parse.repeated(given | {"--gpus": gpus, "--base-image": base_image, "--mount": mount}),
    )
    redactor = redact.Redactor([redact.in_command(command), *(stack.env for stack in stacks)])
    writer, progress = RunWriter.new(results, manifest, redactor), Progress(redactor)
    if named:
        writer.add(Note(text=choice.why))
        progress.say(choice.why)

    def on_stall() -> None:
        output.interim(writer.run, reports, progress)
        progress.say("The job is left running, as --no-kill asks. Ctrl-C ends it.", "yellow")

    with locks.on_gpus(chosen, progress):
        Watch(order, choice, writer, progress, on_stall).run(stacks)
    output.finish(writer.run, reports, as_json)
