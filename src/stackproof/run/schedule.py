"""Runs the plan: stacks take turns, and rounds are added where a comparison needs them."""

import itertools
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from stackproof import plan, units
from stackproof.judge import compare, launches, rates, sequential
from stackproof.plan import Item, Pace
from stackproof.progress import Progress
from stackproof.recorder import Recorder
from stackproof.run import hazards, resume
from stackproof.run.driver import HAZARD_ENV, Driver, Request, request_for
from stackproof.settings import Settings, ladder
from stackproof.store import Json, Note, Plan

# Beyond these, a turn holds several trials.
MOST_ROUNDS = 30
BRIEF_ROUNDS = 10
# Where timings are too noisy to settle anything, each stack spends only this long on trying.
CPU_SPARE_S = 10.0
SAFETY = 1.2
# On CPU a start-up mostly waits. So after the first of a turn, trials overlap and only their outcome counts.
TIMED_PER_TURN = 1
UNTIMED_LANES = 3


class Schedule:
    def __init__(
        self, drivers: Sequence[Driver], settings: Settings, recorder: Recorder, progress: Progress, began: float
    ) -> None:
        self._drivers = drivers
        self._settings = settings
        self._recorder = recorder
        self._progress = progress
        self._began = began
        self._spare_s = 0 if settings.rehearsal else CPU_SPARE_S  # a rehearsal's comparisons decide nothing
        paces = [driver.pace for driver in drivers]
        self._pace = Pace(max(p.start_s for p in paces), max(p.import_s for p in paces), all(p.can_fork for p in paces))
        for driver in drivers:
            driver.hazard_timeout_s = plan.hazard_timeout_s(settings, self._pace)
            driver.fork = self._pace.can_fork
        checks = [check for check in settings.checks if any(driver.can_run(check) for driver in drivers)]
        self._items = plan.make(checks, settings, self._pace, self._left_s())
        for item in self._items:  # a resumed run keeps its plan
            item.count = recorder.run.plan.get(item.checks[0].name, item.count)
        recorder.add(Plan(trials={check.name: item.count for item in self._items for check in item.checks}))

    def _spent_s(self) -> float:
        """Per stack. One stack's hangs are left out, or the others' checks would be cut for them."""
        return (time.monotonic() - self._began - sum(driver.wreck_s for driver in self._drivers)) / len(self._drivers)

    def _left_s(self) -> float:
        return self._settings.budget_s - self._spent_s()

    def _requests(self, item: Item, names: Collection[str], numbers: range, tags: Json) -> list[Request]:
        checks, settings = [check for check in item.checks if check.name in names], self._settings
        if item.group == "bench" and checks[0].joined:
            return [request_for(checks, settings, tags, *shape) for _ in numbers for shape in settings.shapes]
        if checks[0].name != "init/startup":
            return [request_for(checks, settings, tags) for _ in numbers]
        # The first trial of a turn is the timed one on all ranks; the others go up from 2.
        counts = ladder(2, settings.ranks, 2)
        if len(numbers) == 1 and not tags["look"] and not tags["confirming"] and numbers[0] % 4 == 3:
            return [request_for(checks, settings, tags, counts[numbers[0] // 4 % len(counts)])]
        return [
            request_for(checks, settings, tags, 0 if n == numbers[0] else counts[(n - 1) % len(counts)])
            for n in numbers
        ]

    def _round(self, item: Item, names: Collection[str], numbers: range, tags: Json) -> None:
        before, whole = self._spent_s(), len(names) == len(item.checks)
        for place in plan.turns(len(self._drivers), tags["round"]):
            driver = self._drivers[place]
            self._progress.doing(f"{self._title(item)}, round {tags['round'] + 1}: {driver.name}")
            wanted = self._requests(item, names, numbers, tags)
            overlapping = item.checks[0].name == "init/startup" and not self._settings.gpus
            timed = TIMED_PER_TURN if overlapping else len(wanted)
            wanted[timed:] = [replace(request, tags=tags | {"overlapped": True}) for request in wanted[timed:]]
            requests = resume.remaining(self._recorder.run, driver.name, wanted)
            whole &= len(requests) == len(wanted)
            driver.run([request for request in requests if "overlapped" not in request.tags])
            driver.run([request for request in requests if "overlapped" in request.tags], UNTIMED_LANES)
        if whole:
            item.cost_s = (self._spent_s() - before) / len(numbers)

    def _title(self, item: Item) -> str:
        return item.checks[0].name if len(item.checks) == 1 else f"{item.group}/ ({len(item.checks)} checks)"

    def _run_item(self, item: Item) -> None:
        most = BRIEF_ROUNDS if self._settings.brief else MOST_ROUNDS
        rounds = min(item.count, most if item.group == "init" else item.count)
        edges = [item.count * n // rounds for n in range(rounds + 1)] if rounds else []
        for number, (first, last) in enumerate(itertools.pairwise(edges)):
            must = item.fixed or (item.essential and first == 0)
            if not must and SAFETY * item.cost_s * (last - first) > self._left_s():
                break
            self._round(
                item,
                [check.name for check in item.checks],
                range(first, last),
                {"round": number, "look": 0, "confirming": False},
            )
        self._say(item)

    def _say(self, item: Item) -> None:
        for check in item.checks:
            trials = [self._recorder.run.of(driver.name, check.name) for driver in self._drivers]
            if any(trials):
                self._progress.say(f"  {check.name:<30} " + " | ".join(rates.tally(each) for each in trials))

    def _may_add(self, cost_s: float, urgent: bool, reserved_s: float) -> bool:
        """What looks worse may use the whole budget; what is only unsettled must leave room for the rest."""
        if SAFETY * cost_s > self._left_s() - (0 if urgent else reserved_s):
            return False
        return not self._settings.brief or (urgent and not self._settings.rehearsal) or cost_s < self._spare_s

    def _budget_overruled(self) -> bool:
        """The counts that the user gave leave no room for added rounds."""
        given_s = sum(item.cost_s * item.count for item in self._items if item.fixed)
        return given_s > plan.PLANNED_SHARE * self._settings.budget_s

    def _add_rounds(self, step: sequential.Step) -> bool:
        items = [item for item in self._items if any(check.name in step.checks for check in item.checks)]
        reserved_s = sum(item.cost_s * item.count for item in self._items if item.group == "hazard")
        # Otherwise, asking for more trials would hide a slowdown that fewer find.
        owed = step.confirming and self._budget_overruled() and not self._settings.rehearsal
        added = False
        for number in range(step.first, step.first + step.rounds):
            for item in items:
                names = [check.name for check in item.checks if check.name in step.checks]
                urgent = any(name in step.urgent for name in names)
                # A count that the user gave is raised only to settle what looks worse.
                if owed or ((urgent or not item.fixed) and self._may_add(item.cost_s, urgent, reserved_s)):
                    before = self._spent_s()
                    tags = {
                        "round": item.count + item.count % 2 + number,
                        "look": step.look,
                        "confirming": step.confirming,
                    }
                    self._round(item, names, range(1), tags)
                    self._spare_s -= self._spent_s() - before
                    added = True
        return added

    def _compare(self) -> list[compare.Comparison]:
        return launches.comparisons(self._recorder.run)

    def _run_hazards(self, items: list[Item]) -> None:
        timeout_s = self._drivers[0].hazard_timeout_s
        settings = ", ".join(f"{name}={value}" for name, value in HAZARD_ENV.items())
        self._recorder.add(Note(text=f"Hazards ran with a torch timeout of {timeout_s:g} s and {settings}."))
        pool = hazards.Pool(self._drivers, self._settings, self._recorder.run, self._progress, self._left_s)
        pool.run_plan(items)
        pool.top_up(items)
        for item in items:
            self._say(item)

    def run(self) -> None:
        planned_s = sum(item.cost_s * item.count for item in self._items) * len(self._drivers)
        self._progress.say(
            f"Running checks, about {units.show_seconds(planned_s)}: " + " | ".join(d.name for d in self._drivers)
        )
        for item in self._items:
            if item.group != "hazard":
                self._run_item(item)
        sequential.settle(self._compare, self._add_rounds)
        if items := [item for item in self._items if item.group == "hazard"]:
            self._run_hazards(items)
