"""`stackproof build`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from stackproof.cli import options


def build(
    stacks: options.Stacks = None,
    locked: Annotated[str | None, typer.Option(metavar="RUN", help="Rebuild exactly the packages of this run.")] = None,
    config_file: options.ConfigFile = None,
    runtime: options.Runtime = options.RuntimeName.auto,
    base_image: options.BaseImage = None,
    results: options.Results = Path("results"),
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
) -> None:
    """Only build the stacks, and check that each imports torch."""
    from stackproof import store
    from stackproof.cli import dry_run as preview
    from stackproof.cli import output, parse
    from stackproof.run.build import build_one, from_run
    from stackproof.runtimes import choose
    from stackproof.stacks.select import select
    from stackproof.system.progress import Progress
    from stackproof.system.redact import Redactor

    config = parse.load_config(config_file, base_image)
    if locked:
        selection, locks = from_run(store.load(store.find(results, locked)), stacks or [])
        used = {lock.runtime for name, lock in locks.items() if lock.packages}
        if runtime == "auto" and used == {"venv"}:
            runtime = options.RuntimeName.venv
    else:
        selection, locks = select(stacks or [], config, []), {}
    choice = choose.choose(selection.stacks, runtime, config, locks)
    redactor = Redactor([{"index": config.torch_index or ""}, *(stack.env for stack in selection.stacks)])
    if dry_run:
        preview.show(selection, choice, None, None, redactor, as_json)
    choose.check_disk(choice.needs)
    if dry_run:
        return
    progress = Progress(redactor)
    output.say_selection(selection, choice, progress)
    with progress.live():
        built = [
            build_one(stack, choice.runtimes[stack.name], locks.get(stack.name), progress) for stack in selection.stacks
        ]
    if as_json:
        print(json.dumps(redactor.data({"schema": 1, "stacks": built}), indent=1))
    raise typer.Exit(int(any(result["broken"] for result in built)))
