"""One whole run: prepare the stacks, start them, run the schedule, and leave nothing behind."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from stackproof import interrupts, locks, units
from stackproof.diagnose.nodes import SURVEY
from stackproof.errors import BrokenStack, Halted, HarnessFault
from stackproof.judge.verdicts import judge
from stackproof.progress import Progress
from stackproof.recorder import Recorder
from stackproof.run import first_start
from stackproof.run.driver import Driver
from stackproof.run.experiments import Experimenter
from stackproof.run.gpu_guard import GpuGuard
from stackproof.run.pairs import Narrower
from stackproof.run.schedule import Schedule
from stackproof.run.session import Session
from stackproof.runtimes import images
from stackproof.runtimes.choose import Choice
from stackproof.runtimes.interface import Runtime
from stackproof.settings import Settings
from stackproof.stacks.select import Selection
from stackproof.stacks.spec import Stack
from stackproof.store import Change, End, Fault, Note, Prepared, StackFacts


def prepare(
    stack: Stack, runtime: Runtime, progress: Progress, output: list[str], lock: Prepared | None = None
) -> Prepared:
    """Build or pull one stack, with live progress. Its output is added to `output`."""

    def log(line: str) -> None:
        output.append(line)
        progress.doing(f"{stack.name}: {line.strip()}")

    began = time.monotonic()
    if stack.kind != "python":
        locks.use_cache()
    progress.doing(f"preparing {stack.name}")
    try:
        prepared = runtime.prepare(stack, log, lock)
    except images.ENGINE_ERRORS as error:
        raise HarnessFault(f"the Docker engine failed: {images.explain(error)}") from None
    how = f"made in {units.show_seconds(time.monotonic() - began)}" if output else "nothing to build"
    progress.say(f"  {stack.name}: {prepared.target} ({how})")
    return prepared


def prepare_and_log(stack: Stack, choice: Choice, recorder: Recorder, progress: Progress) -> Prepared:
    output: list[str] = []
    try:
        runtime = choice.runtimes[stack.name]
        # On Slurm it was prepared, with progress, before the allocation.
        prepared = runtime.prepare(stack, output.append) if choice.slurm else prepare(stack, runtime, progress, output)
    except (BrokenStack, HarnessFault):
        if trouble := choice.runtimes[stack.name].trouble():
            raise Halted(trouble) from None
        raise
    finally:
        if output:
            recorder.log(stack.name, "build", "\n".join(output))
    earlier = recorder.run.facts[stack.name].prepared
    if earlier and (earlier.packages or earlier.image_id) != (prepared.packages or prepared.image_id):
        raise HarnessFault("it has changed since the run began. Start a new run")
    recorder.add(StackFacts(stack=stack.name, prepared=prepared))
    return prepared


class Matrix:
    def __init__(
        self, selection: Selection, choice: Choice, settings: Settings, recorder: Recorder, progress: Progress
    ) -> None:
        self._stacks = {stack.name: stack for stack in selection.stacks}
        self._choice = choice
        self._settings = replace(settings)  # its sizes may be capped for this run
        self._recorder = recorder
        self._progress = progress
        self._drivers: list[Driver] = []
        self._prepared: dict[str, Prepared] = {}
        self._admitted: dict[str, Driver] = {}  # also those whose first start then failed

    @contextmanager
    def _contained(self, name: str) -> Iterator[None]:
        """A stack that cannot be built or started drops out, and the others go on."""
        try:
            yield
            return
        except BrokenStack as error:
            self._recorder.add(StackFacts(stack=name, broken=str(error)))
            self._progress.say(f"  {name} is broken: {error}", "red")
        except HarnessFault as fault:
            self._recorder.add(Fault(stack=name, reason=str(fault)))
            self._progress.say(f"  {name} could not be run: {fault}", "yellow")
        for driver in [driver for driver in self._drivers if driver.name == name]:
            self._drivers.remove(driver)
            driver.session.stop()

    def _prepare(self, stack: Stack, cleanup: ExitStack) -> None:
        run = self._recorder.run
        # Broken before the run was resumed. One that got as far as its first start still has experiments to come.
        if run.facts[stack.name].broken and not run.of(stack.name, "init/startup"):
            return
        self._prepared[stack.name] = prepare_and_log(stack, self._choice, self._recorder, self._progress)
        driver = self._driver(stack)
        cleanup.callback(self._close, stack.name, driver.session)
        self._drivers.append(driver)

    def _driver(self, stack: Stack) -> Driver:
        runtime, settings = self._choice.runtimes[stack.name], self._settings
        trains = any(check.trains for check in settings.checks)
        session = Session(runtime, stack, self._prepared[stack.name], settings.gpus, {"trains": trains})
        return Driver(stack.name, stack.env, session, settings, self._recorder)

    @contextmanager
    def _variant(self, name: str, change: Change | None) -> Iterator[Driver]:
        """A new supervisor for a stack, since torch and NCCL read some variables on import."""
        stack, change = self._stacks[name], change or Change()
        driver = self._driver(replace(stack, env=stack.env | change.env, shm_size=change.shm_size))
        driver.prove_gpus = self._admitted[name].prove_gpus
        # A stack that never started well has no deadlines of its own, so the most patient stack's apply.
        own = [self._admitted[name].deadlines_s, *(other.deadlines_s for other in self._drivers)]
        driver.deadlines_s = {phase: max(limits[phase] for limits in own) for phase in driver.deadlines_s}
        try:
            driver.session.start()
            driver.session.wait_until_ready()
            yield driver
        finally:
            driver.session.stop()

    def _experiment(self) -> None:
        larger_shm = f"{max(8 * units.parse_bytes(self._choice.container.shm_size) // units.GIB, 8)}G"
        healthy = [driver for driver in self._drivers if driver.healthy and not driver.retired]
        for stack in judge(self._recorder.run).stacks:
            if stack.name in self._admitted and not stack.entry.control:
                contained = self._prepared[stack.name].runtime == "docker"
                experimenter = Experimenter(stack, self._variant, self._settings, self._recorder, self._progress)
                experimenter.run(larger_shm if contained else None, healthy)

    def _close(self, name: str, session: Session) -> None:
        with self._contained(name):
            session.stop()
        if session.output.strip():
            self._recorder.log(name, "supervisor", session.output)

    def _start(self, driver: Driver) -> None:
        self._progress.doing(f"starting {driver.name}")
        driver.session.start()
        if started := driver.session.started:
            self._recorder.add(StackFacts(stack=driver.name, network=started.network))
            for text in started.notes:
                self._recorder.add(Note(text=text))

    def _admit(self, driver: Driver) -> None:
        first_start.admit(driver, self._stacks[driver.name], self._settings, self._recorder)
        self._admitted[driver.name] = driver

    def _first_start(self, driver: Driver) -> None:
        if reason := self._recorder.run.facts[driver.name].broken:
            raise BrokenStack(reason)
        if not driver.retired:
            self._progress.doing(f"first start of {driver.name}")
            first_start.calibrate(driver, self._settings, self._recorder)
        if self._settings.gpus and driver.healthy:
            first_start.survey(driver, self._settings, self._recorder)

    def _survey_the_nodes(self) -> None:
        able = [driver for driver in self._drivers if not driver.retired]
        if self._settings.nodes > 2 and able and not any(check == SURVEY for _, check in self._recorder.run.pairs):
            self._progress.doing("testing pairs of nodes")
            driver = max(able, key=lambda driver: driver.healthy)
            with self._contained(driver.name):
                Narrower(driver, self._settings, self._recorder, self._settings.budget_s / 2).survey()

    def _note(self, text: str) -> None:
        self._recorder.add(Note(text=text))
        self._progress.say(text, "yellow")

    def _run(self, cleanup: ExitStack, allow_busy: bool) -> None:
        for stack in self._stacks.values():
            with self._contained(stack.name):
                self._prepare(stack, cleanup)
        if self._settings.gpus:
            guard = GpuGuard(self._settings, self._drivers, allow_busy, self._note)
            for driver in self._drivers:
                driver.prove_gpus = guard.prove
        began = time.monotonic()
        for step in (self._start, self._admit, self._first_start):
            for driver in list(self._drivers):
                with self._contained(driver.name):
                    step(driver)
        self._survey_the_nodes()
        if self._drivers:
            first_start.cap_sizes(self._drivers, self._settings, self._recorder)
            Schedule(self._drivers, self._settings, self._recorder, self._progress, began).run()
        if self._settings.experiment_budget_s:
            self._experiment()

    def run(self, allow_busy: bool) -> None:
        began = time.monotonic()
        cleanup = ExitStack()
        try:
            try:
                self._run(cleanup, allow_busy)
            finally:
                with interrupts.deferred():
                    self._progress.doing("stopping")
                    cleanup.close()
        except KeyboardInterrupt:
            self._recorder.add(Fault(reason="the run was interrupted"))
        except (Halted, OSError) as error:
            self._recorder.add(Fault(reason=str(error)))
        self._recorder.add(End(seconds=round(time.monotonic() - began, 1)))
