"""`stackproof doctor`."""

import json
from dataclasses import asdict

import typer

from stackproof.cli import options


def doctor(
    stacks: options.Stacks = None,
    config_file: options.ConfigFile = None,
    device: options.Device = options.DeviceName.auto,
    gpus: options.Gpus = None,
    as_json: options.AsJson = False,
) -> None:
    """Check this host, and these stacks against it. It changes nothing, and exits 1 on a failure."""
    from rich.console import Console

    from stackproof import doctor as the_doctor
    from stackproof.accelerators import nvidia
    from stackproof.cli import output, parse
    from stackproof.doctor import gpus as on_gpus
    from stackproof.doctor.line import DoctorResult
    from stackproof.stacks.select import select
    from stackproof.system.redact import Redactor

    config = parse.load_config(config_file, None)
    selected = select(stacks or [], config, []).stacks
    try:
        chosen = nvidia.choose(device, gpus)
        gpu_line = on_gpus.found(chosen)
    except nvidia.NoUsableGpu as error:
        chosen, gpu_line = [], DoctorResult("gpus", "failure", error.problem, error.fix)
    redactor = Redactor(stack.env for stack in selected)
    lines = redactor.data([asdict(line) for line in the_doctor.examine(selected, config, chosen, None, gpu_line)])
    output.print_doctor(Console(stderr=as_json, highlight=False), lines)
    if as_json:
        print(json.dumps({"schema": 1, "checks": lines}, indent=1))
    raise typer.Exit(int(any(line["status"] == "failure" for line in lines)))
