"""One whole run: prepare the stacks, start them, run the schedule, and leave nothing behind."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from stackproof.diagnose.nodes import SURVEY
from stackproof.errors import BrokenStack, HarnessFault
from stackproof.judge.verdicts import judge
from stackproof.planning.settings import Settings
from stackproof.run import calibration
from stackproof.run.ending import recording_the_end
from stackproof.run.experiments import Experimenter
from stackproof.run.gpu_guard import GpuGuard
from stackproof.run.pair_tests import PairTester
from stackproof.run.preparation import Preparer
from stackproof.run.schedule import Schedule
from stackproof.run.stack_runner import StackRunner
from stackproof.run.supervisor_client import SupervisorClient
from stackproof.run.workload import WorkloadLauncher
from stackproof.stacks.spec import Stack
from stackproof.store import Fault, Note, Prepared, SettingChange, StackFacts
from stackproof.store.writer import RunWriter
from stackproof.system import interrupts, units
from stackproof.system.progress import Progress


class Matrix:
    def __init__(
        self, stacks: Sequence[Stack], preparer: Preparer, settings: Settings, writer: RunWriter, progress: Progress
    ) -> None:
        self._stacks = {stack.name: stack for stack in stacks}
        self._preparer = preparer
        self._runtime = preparer.runtime
        self._settings = replace(settings)  # its sizes may be capped for this run
        self._writer = writer
        self._progress = progress
        self._runners: list[StackRunner] = []
        self._prepared: dict[str, Prepared] = {}
        self._admitted: dict[str, StackRunner] = {}  # also those whose first start then failed

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        """A stack that cannot be built or started drops out, and the others go on."""
        try:
            yield
            return
        except BrokenStack as error:
            self._writer.add(StackFacts(stack=name, broken=str(error)))
            self._progress.say(f"  {name} is broken: {error}", "red")
        except HarnessFault as fault:
            self._writer.add(Fault(stack=name, reason=str(fault)))
            self._progress.say(f"  {name} could not be run: {fault}", "yellow")
        for runner in [runner for runner in self._runners if runner.name == name]:
            self._runners.remove(runner)
            runner.supervisor.stop()

    def _prepare(self, stack: Stack, cleanup: ExitStack) -> None:
        run = self._writer.run
        # Broken before the run was resumed. One that got as far as its first start still has experiments to come.
        starts = [check for check, traits in run.manifest.traits.items() if traits.plain_start]
        if run.facts[stack.name].broken and not any(run.of(stack.name, check) for check in starts):
            return
        for line in run.manifest.doctor:
            if stack.kind == "image" and (line.stack, line.check, line.status) == (stack.name, "driver", "failure"):
                raise BrokenStack(f"{line.text} {line.fix}")  # which spares its pull
        self._prepared[stack.name] = self._preparer.prepare_and_record(stack, self._writer)
        runner = self._runner(stack)
        cleanup.callback(self._close, stack.name, runner.supervisor)
        self._runners.append(runner)

    def _runner(self, stack: Stack) -> StackRunner:
        settings = self._settings
        trains = any(check.trains for check in settings.checks)
        supervisor = SupervisorClient(self._runtime, stack, self._prepared[stack.name], settings.gpus, trains=trains)
        workloads = WorkloadLauncher(self._runtime, stack, self._prepared[stack.name], settings, self._writer)
        return StackRunner(stack.name, stack.env, supervisor, workloads, settings, self._writer)

    @contextmanager
    def _variant(self, name: str, change: SettingChange | None) -> Iterator[StackRunner]:
        """A new supervisor for a stack, since torch and NCCL read some variables on import."""
        stack = self._stacks[name]
        change = change or SettingChange()
        runner = self._runner(replace(stack, env=stack.env | change.env, shm_size=change.shm_size))
        runner.prove_gpus = self._admitted[name].prove_gpus
        runner.handed = self._admitted[name].handed
        # A stack that never started well has no deadlines of its own, so the most patient stack's apply.
        own = [self._admitted[name].deadlines_s, *(other.deadlines_s for other in self._runners)]
        runner.deadlines_s = {phase: max(limits[phase] for limits in own) for phase in runner.deadlines_s}
        try:
            runner.supervisor.start()
            runner.supervisor.wait_until_ready()
            yield runner
        finally:
            runner.supervisor.stop()

    def _experiment(self) -> None:
        larger_shm = f"{max(8 * units.parse_bytes(self._runtime.config.container.shm_size) // units.GIB, 8)}G"
        healthy = [runner for runner in self._runners if runner.healthy and not runner.stopped]
        for stack in judge(self._writer.run).stacks:
            if stack.name in self._admitted and not stack.entry.control:
                contained = self._runtime.in_container(self._stacks[stack.name])
                experimenter = Experimenter(stack, self._variant, self._settings, self._writer, self._progress)
                experimenter.run(larger_shm if contained else None, healthy)

    def _close(self, name: str, supervisor: SupervisorClient) -> None:
        with self._dropping_on_failure(name):
            supervisor.stop()
        if supervisor.output.strip():
            self._writer.log(name, "supervisor", supervisor.output)

    def _start(self, runner: StackRunner) -> None:
        self._progress.doing(f"starting {runner.name}")
        runner.supervisor.start()
        if started := runner.supervisor.started:
            self._writer.add(StackFacts(stack=runner.name, network=started.network))

    def _admit(self, runner: StackRunner) -> None:
        try:
            calibration.admit(runner, self._stacks[runner.name], self._settings, self._writer)
        finally:
            for text in runner.supervisor.notes:
                self._writer.add(Note(text=text))
        self._admitted[runner.name] = runner

    def _start_and_admit(self, runner: StackRunner) -> None:
        self._start(runner)
        self._admit(runner)

    def _first_start(self, runner: StackRunner) -> None:
        if reason := self._writer.run.facts[runner.name].broken:
            raise BrokenStack(reason)
        if not runner.stopped:
            self._progress.doing(f"first start of {runner.name}")
            calibration.calibrate(runner, self._settings, self._writer)
        if self._settings.gpus and runner.healthy:
            calibration.log_nccl_choices(runner, self._settings, self._writer)

    def _bring_up(self) -> None:
        """The stacks import torch side by side, unless only one can run at a time."""
        # Each stack's probe opens every GPU, so where a GPU takes one process at a time the stacks start in turn.
        in_turn = any(gpu.exclusive for gpu in self._settings.gpus)
        starting = [self._start_and_admit] if in_turn else [self._start, self._admit]
        steps = (*starting, self._first_start)
        order = [(step, runner) for step in steps for runner in self._runners]
        if self._runtime.one_stack_at_a_time:
            order = [(step, runner) for runner in self._runners for step in steps]
        for step, runner in order:
            if runner in self._runners:
                with self._dropping_on_failure(runner.name):
                    step(runner)

    def _survey_the_nodes(self) -> None:
        able = [runner for runner in self._runners if not runner.stopped]
        if self._settings.nodes > 2 and able and not any(check == SURVEY for _, check in self._writer.run.pairs):
            self._progress.doing("testing pairs of nodes")
            runner = max(able, key=lambda runner: runner.healthy)
            with self._dropping_on_failure(runner.name):
                PairTester(runner, self._settings, self._writer, self._settings.budget_s / 2).survey()

    def _note(self, text: str) -> None:
        self._writer.add(Note(text=text))
        self._progress.say(text, "yellow")

    def _run(self, cleanup: ExitStack, allow_busy: bool) -> None:
        for stack in self._stacks.values():
            with self._dropping_on_failure(stack.name):
                self._prepare(stack, cleanup)
        if self._settings.gpus:
            guard = GpuGuard(self._settings, self._runners, allow_busy, self._note)
            for runner in self._runners:
                runner.prove_gpus = guard.prove
        began = time.monotonic()
        self._bring_up()
        self._survey_the_nodes()
        if self._runners:
            calibration.cap_sizes(self._runners, self._settings, self._writer)
            Schedule(self._runners, self._settings, self._writer, self._progress, began).run()
        if self._settings.experiment_budget_s:
            self._experiment()

    def run(self, allow_busy: bool) -> None:
        """Prepare and start the stacks, run the checks, then experiment. `allow_busy` leaves GPU memory unwatched."""
        with recording_the_end(self._writer):
            cleanup = ExitStack()
            try:
                self._run(cleanup, allow_busy)
            finally:
                with interrupts.deferred():
                    self._progress.doing("stopping")
                    cleanup.close()
