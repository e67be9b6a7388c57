"""`build`: only builds the stacks, and checks that each imports torch."""

import json
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel, Field

from stackproof import store
from stackproof.app import pipeline, preview
from stackproof.app.options import BuildOptions
from stackproof.app.pipeline import Command, Plan
from stackproof.report import terminal
from stackproof.run.build import BuiltStack, build_one, from_run
from stackproof.run.preparation import Preparer
from stackproof.runtimes.interface import Hardware
from stackproof.stacks.config import Config
from stackproof.stacks.select import Selection, select
from stackproof.store import Prepared, masking
from stackproof.system.redact import Redactor


class BuildResult(BaseModel):
    """What `build --json` prints."""

    schema_version: Literal[1] = Field(default=1, serialization_alias="schema")
    stacks: list[BuiltStack]

    def to_json(self) -> str:
        left_out = {"stacks": {"__all__": {"build": {"torch_packages"}}}}
        return json.dumps(self.model_dump(mode="json", by_alias=True, exclude=left_out), indent=1) + "\n"


def _masked(stack: BuiltStack, redactor: Redactor) -> BuiltStack:
    """Masked as a run's record of the stack would be, so that the names of images and packages stay usable."""
    record = stack.model_dump()
    record["prepared"] = record.pop("build")
    record["stack"] = record.pop("name")
    safe = masking.masked(record, redactor)
    return BuiltStack(name=safe["stack"], broken=safe["broken"], build=safe["prepared"], observed=safe["observed"])


class BuildCommand(Command[list[BuiltStack], BuildResult]):
    name = "build"
    options: BuildOptions

    def __init__(self, stacks: Sequence[str], options: BuildOptions) -> None:
        self.options = options
        self._named = stacks
        self._stored_stacks: Selection | None = None
        self._locked: dict[str, Prepared] = {}
        if options.locked:
            self._stored_stacks, self._locked = from_run(
                store.load(store.find(options.results, options.locked)), stacks
            )

    def select_stacks(self, config: Config, hardware: Hardware) -> Selection:
        return self._stored_stacks or select(self._named, config, [])

    def locked_packages(self) -> Mapping[str, Prepared]:
        return self._locked

    def execute(self, plan: Plan, preparer: Preparer, hardware: Hardware) -> list[BuiltStack]:
        terminal.say_selection(plan.selection, plan.placement, plan.progress)
        built = []
        with plan.progress.live():
            for stack in plan.selection.stacks:
                built.append(build_one(stack, preparer, self._locked.get(stack.name), plan.progress))
        return built

    def report(self, plan: Plan, work: list[BuiltStack]) -> BuildResult:
        return BuildResult(stacks=[_masked(stack, plan.progress.redactor) for stack in work])


def run(stacks: Sequence[str], options: BuildOptions) -> BuildResult:
    return pipeline.run(BuildCommand(stacks, options))


def dry_run(stacks: Sequence[str], options: BuildOptions) -> preview.Preview:
    return preview.describe(pipeline.make_plan(BuildCommand(stacks, options)))
