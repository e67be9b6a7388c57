"""`stackproof build`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from stackproof import store
from stackproof.cli import dry_run as preview
from stackproof.cli import options, output
from stackproof.errors import BrokenStack, UsageError, suggest
from stackproof.progress import Progress
from stackproof.redact import MASK, Redactor
from stackproof.run import first_start
from stackproof.run.matrix import prepare
from stackproof.run.session import Session
from stackproof.runtimes import choose
from stackproof.runtimes.interface import Runtime
from stackproof.stacks import spec
from stackproof.stacks.select import Selection, select
from stackproof.store import Json, Prepared


def _from_run(run: store.Run, names: list[str]) -> tuple[Selection, dict[str, Prepared]]:
    for name in set(names) - set(run.facts):
        raise UsageError(f"Run {run.manifest.id} has no stack {name!r}. {suggest(name, run.facts)}")
    selection, locks = Selection(), {}
    for entry in (entry for entry in run.manifest.stacks if entry.name in (names or run.facts) and not entry.control):
        prepared = run.facts[entry.name].prepared
        if not prepared or prepared.runtime == "in place":
            selection.left_out[entry.name] = "That run did not build it."
            continue
        env = {name: value for name, value in entry.env.items() if MASK not in value}
        selection.stacks.append(replace(spec.parse(entry.spec), label=entry.name, env=env))
        locks[entry.name] = prepared
    if not locks:
        raise UsageError(f"Run {run.manifest.id} built no stack, so there is nothing to rebuild.")
    return selection, locks


def _build(stack: spec.Stack, runtime: Runtime, lock: Prepared | None, progress: Progress) -> Json:
    """Build a stack, and import torch in it to see which NCCL it loads."""
    result: Json = {"name": stack.name, "broken": None, "build": None, "observed": None}
    try:
        prepared = prepare(stack, runtime, progress, [], lock)
        result["build"] = prepared.model_dump(exclude={"torch_packages"})
        if lock and (differing := set(lock.packages) ^ set(prepared.packages)):
            raise BrokenStack(f"its packages differ from the run's: {' '.join(sorted(differing))}")
        if lock and lock.base_digest and prepared.base_digest and lock.base_digest != prepared.base_digest:
            progress.say(f"  {stack.name}: the packages are the run's, but the base image is another.", "yellow")
        session = Session(runtime, stack, prepared, [])
        try:
            session.start()
            result["observed"] = observed = session.wait_until_ready()["observed"]
        finally:
            session.stop()
        first_start.check_swap(stack, observed)
        progress.say(
            f"    torch {observed['torch']}, NCCL built {observed['nccl_built']}, loaded {observed['nccl_loaded']}"
        )
    except BrokenStack as error:
        result["broken"] = str(error)
        progress.say(f"  {stack.name} is broken: {error}", "red")
    return result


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
    config = options.load_config(config_file, base_image)
    if locked:
        selection, locks = _from_run(store.load(store.find(results, locked)), stacks or [])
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
            _build(stack, choice.runtimes[stack.name], locks.get(stack.name), progress) for stack in selection.stacks
        ]
    if as_json:
        print(json.dumps(redactor.data({"schema": 1, "stacks": built}), indent=1))
    raise typer.Exit(int(any(result["broken"] for result in built)))
