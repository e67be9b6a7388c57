"""Builds a stack without running checks on it, anew or from a stored run's packages."""

from dataclasses import replace

from stackproof import store
from stackproof.errors import BrokenStack, UsageError, suggest
from stackproof.run import calibration
from stackproof.run.matrix import prepare
from stackproof.run.supervisor_client import SupervisorClient
from stackproof.runtimes.interface import Runtime
from stackproof.stacks import spec
from stackproof.stacks.select import Selection
from stackproof.store import Json, Prepared
from stackproof.system.progress import Progress
from stackproof.system.redact import MASK


def from_run(run: store.Run, names: list[str]) -> tuple[Selection, dict[str, Prepared]]:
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


def build_one(stack: spec.Stack, runtime: Runtime, lock: Prepared | None, progress: Progress) -> Json:
    """Build a stack, and import torch in it to see which NCCL it loads."""
    result: Json = {"name": stack.name, "broken": None, "build": None, "observed": None}
    try:
        prepared = prepare(stack, runtime, progress, [], lock)
        result["build"] = prepared.model_dump(exclude={"torch_packages"})
        if lock and (differing := set(lock.packages) ^ set(prepared.packages)):
            raise BrokenStack(f"its packages differ from the run's: {' '.join(sorted(differing))}")
        if lock and lock.base_digest and prepared.base_digest and lock.base_digest != prepared.base_digest:
            progress.say(f"  {stack.name}: the packages are the run's, but the base image is another.", "yellow")
        supervisor = SupervisorClient(runtime, stack, prepared, [])
        try:
            supervisor.start()
            result["observed"] = observed = supervisor.wait_until_ready()["observed"]
        finally:
            supervisor.stop()
        calibration.check_swap(stack, observed)
        progress.say(
            f"    torch {observed['torch']}, NCCL built {observed['nccl_built']}, loaded {observed['nccl_loaded']}"
        )
    except BrokenStack as error:
        result["broken"] = str(error)
        progress.say(f"  {stack.name} is broken: {error}", "red")
    return result
