"""Chooses the failures whose stacks and logs the page shows, and the processes that it shows of each."""

from collections.abc import Iterator, Sequence

from stackproof.diagnose import stacks, suspects
from stackproof.diagnose.suspects import Blame
from stackproof.judge.checks import CheckResult
from stackproof.judge.verdicts import Judgement, StackResult
from stackproof.report.evidence import FailureEvidence, Process
from stackproof.report.words import timeline
from stackproof.store import Trial
from stackproof_suites.evidence import frames, snapshot
from stackproof_suites.protocol import Evidence, Outcome, Phase, ProcessState, RankSnapshot

# The page must stay small enough to mail.
FAILURES_PER_STACK = 3
PROCESSES_OF_A_KIND = 4
OWN_LINES = 6
MOST_STACKS_WITH_HAZARDS = 5


def _process(title: str, process: RankSnapshot, evidence: Evidence) -> Process:
    own_lines = []
    if stacks.own_site(process):
        texts = {line.site: line.text for line in evidence.source}
        for frame in frames.own(frames.parse(process.stack))[:OWN_LINES]:
            own_lines.append(f"{frame.site}, in {frame.function}\n    {texts.get(frame.site, '')}".rstrip())
    return Process(title, own_lines, process)


def _stuck_workers(evidence: Evidence) -> list[RankSnapshot]:
    """Return the loader workers that are in a dataset's code while their rank waits, one for each rank and line."""
    waiting_ranks = {rank.rank for rank in evidence.ranks if snapshot.waits_for_loader(rank)}
    by_place = {}
    for worker in evidence.processes:
        if worker.of_rank in waiting_ranks and (site := stacks.worker_site(worker)):
            by_place[worker.of_rank, site] = worker
    return list(by_place.values())


def _ranks_title(alike: Sequence[RankSnapshot]) -> str:
    """Name ranks that are in the same place."""
    first = alike[0]
    title = suspects.name(rank.rank for rank in alike).capitalize()
    if first.job:
        title += " of the second job"
    if len(alike) == 1 and first.node:
        title += f" on {first.node}"
    return title if first.phase is Phase.WORK else f"{title}, in {first.phase}"


def _processes(evidence: Evidence, blame: Blame) -> Iterator[Process]:
    for worker in _stuck_workers(evidence)[:PROCESSES_OF_A_KIND]:
        yield _process(f"A loader worker of rank {worker.of_rank}", worker, evidence)

    suspects_first = sorted(stacks.group_stacks(evidence.ranks), key=lambda alike: alike[0].rank not in blame.ranks)
    for alike in suspects_first[:PROCESSES_OF_A_KIND]:
        rank = alike[0]
        if rank.stack or rank.log or rank.state is not ProcessState.GONE:
            yield _process(_ranks_title(alike), rank, evidence)

    if not evidence.ranks:
        for process in evidence.processes[:PROCESSES_OF_A_KIND]:
            yield _process(process.program, process, evidence)


def _failure_evidence(trial: Trial, blame: Blame) -> FailureEvidence:
    evidence = trial.evidence
    in_time = timeline.ranks_in_time(evidence.ranks, blame) if trial.outcome is Outcome.HANG else None
    return FailureEvidence(in_time, list(_processes(evidence, blame)), evidence.launcher_log, evidence.ras)


def _chosen(stack: StackResult, with_known_faults: bool) -> list[CheckResult]:
    first_of_kind: dict[object, CheckResult] = {}
    for result in stack.failing_checks:
        first_of_kind.setdefault((result.worst, result.phase, result.blame.kind), result)
    chosen = list(first_of_kind.values())[:FAILURES_PER_STACK]
    if with_known_faults:
        chosen += [*stack.shared_faults[:FAILURES_PER_STACK], *stack.known_hazards]
    return chosen


def shown(judgement: Judgement) -> list[dict[str, FailureEvidence]]:
    """Return the evidence for each stack, by check."""
    few_stacks = len(judgement.stacks) <= MOST_STACKS_WITH_HAZARDS
    by_stack = []
    for stack in judgement.stacks:
        results = _chosen(stack, with_known_faults=few_stacks or stack is judgement.stacks[0])
        by_stack.append(
            {result.check: _failure_evidence(result.example, result.blame) for result in results if result.example}
        )
    return by_stack
