"""`stackproof matrix`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stackproof.cli import options

OWN_STACKS = "To compare your own stacks, with the one you use now first:\n  nox -s matrix -- image:CURRENT ngc:25.06"


class Network(StrEnum):
    auto = "auto"
    none = "none"
    host = "host"


class Container(StrEnum):
    auto = "auto"
    pyxis = "pyxis"
    apptainer = "apptainer"
    venv = "venv"


def matrix(
    context: typer.Context,
    stacks: options.Stacks = None,
    config: options.ConfigFile = None,
    runtime: options.Runtime = options.RuntimeName.auto,
    device: options.Device = options.DeviceName.auto,
    ranks: options.Ranks = None,
    gpus: options.Gpus = None,
    allow_busy: options.AllowBusy = False,
    profile: options.Profile = None,
    budget: Annotated[str | None, typer.Option("--budget", metavar="TIME", help="A limit per stack, like 20m.")] = None,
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
    network: Annotated[
        Network | None, typer.Option(case_sensitive=False, help="The containers' network; none is loopback only.")
    ] = None,
    base_image: options.BaseImage = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="Slurm: default 2, or all of the allocation.")] = None,
    gpus_per_node: Annotated[str | None, typer.Option(metavar="[TYPE:]N", help="Slurm: GPUs to ask for.")] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="Slurm: for a new allocation.")] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="Slurm: for a new allocation.")] = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="LIMIT", help="Slurm: default from the budgets.")
    ] = None,
    slurm_option: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help="Slurm: one more for salloc. Repeatable.")
    ] = None,
    container: Annotated[
        Container | None, typer.Option(case_sensitive=False, help="Slurm: how stacks run on the nodes.")
    ] = None,
    resume: Annotated[str | None, typer.Option(metavar="RUN", help="Finish an incomplete run.")] = None,
    results: options.Results = Path("results"),
    reports: options.Reports = Path("reports"),
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
) -> None:
    """Build the stacks, run the checks, judge them and write the report."""
    from stackproof import store
    from stackproof.cli import output, parse, resuming
    from stackproof.cli.conduct import Conductor
    from stackproof.cli.order import Order
    from stackproof.stacks.config import Config

    given = {name: value for name, value in context.params.items() if name in Order.model_fields and value}
    order, earlier = Order.model_validate(given | {"config": config and str(config)}), None
    parse.check_writable(results, "--results")
    parse.check_writable(reports, "--reports")
    if resume:
        earlier = store.load(store.find(results, resume))
        order = resuming.stored_order(earlier.manifest, stacks or [], order)
        if not earlier.unfinished and not dry_run:
            output.finish(earlier, reports, as_json, "That run was complete already.")
        order = resuming.with_secrets(order)
    settings = Config.model_validate(earlier.manifest.config) if earlier else parse.load_config(config, None)
    conductor = Conductor(stacks or [], order, settings, earlier)
    if dry_run:
        conductor.preview(as_json)
    else:
        output.finish(conductor.run(results), reports, as_json, OWN_STACKS * (not (stacks or config or resume)))
