"""The grids of the page: each check on each stack, and each torch with each NCCL."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.judge import traits
from stackproof.judge.checks import CheckResult
from stackproof.judge.compare import Comparison
from stackproof.judge.enums import Change, SizeRange
from stackproof.judge.verdicts import Judgement, StackResult
from stackproof.report import tallies, wording
from stackproof.store import GroupWords

# Each tone of a cell, with its sign and its meaning.
TONES = {
    "bad": ("\u2715", "a finding"),
    "accepted": ("\u2691", "accepted"),
    "doubt": ("?", "not settled"),
    "known": ("!", "a known hazard, or a fault that the baseline shares"),
    "good": ("\u2713", "ok"),
    "plain": ("\u00b7", "fails promptly, or copes"),
    "skipped": ("\u2013", "skipped"),
}
_ALIKE = {"known": "known to end badly", "good": "ok", "plain": "harmless", "skipped": "skipped"}


def tone(result: CheckResult) -> str:
    """The key of a check's sign and colour."""
    if result.gaps.not_run:
        return "accepted" if result.accepted else "doubt"
    if result.skipped and not result.lost:
        return "skipped"
    if result.node_at_fault or result.looks_worse or result.looks_heavier:
        return "doubt"
    if result.shared and not (result.slower or result.heavier):
        return "known"
    if result.change is Change.WORSE or (result.failed and not result.hazard):
        return "accepted" if result.accepted else "bad"
    if result.hazardous:
        return "known"
    if result.doubts or result.gaps.unseen or any(each.open for each in result.comparisons):
        return "doubt"
    return "plain" if result.hazard else "good"


def leading_comparison(result: CheckResult) -> Comparison | None:
    """The one that stands for a benchmark or a workload: the worst of those that decide its verdict."""
    if result.failed or result.fallback or result.traits.plain_start or not traits.is_time_critical(result.traits):
        return None
    ranges = [each for each in result.comparisons if each.range is not SizeRange.ONE_SIZE]
    deciding = [each for each in result.comparisons if each.primary or each.suspect]
    better = [each for each in deciding if each.change is Change.BETTER and result.change is Change.BETTER]
    return max(result.slower or better or deciding or ranges, key=lambda each: each.shift.estimate, default=None)


def ratio(comparison: Comparison, decimals: int = 2) -> str:
    return f"{math.exp(comparison.shift.estimate):.{decimals}f}"


def text(result: CheckResult) -> str:
    """A check in a few words."""
    if result.lost:
        return "missing"
    if result.skipped:
        return "skipped"
    if result.gaps.lost and not result.failed:
        return "partly missing"
    if (result.doubts or result.gaps.unseen) and not (result.failed or result.slower):
        return "not judged"
    if leading := leading_comparison(result):
        measure = leading.series.measure
        return f"{ratio(leading)}x the {'memory' if measure and measure.is_memory else 'time'}"
    if result.slower and not result.failed:
        return "slower"
    if result.heavier and not result.failed:
        return "takes more"
    if result.change is Change.BASELINE and traits.is_benchmark(result.traits) and not result.failed:
        return "ok"
    return "over sockets" if result.fallback else tallies.tally(result.trials)


def hint(result: CheckResult) -> str:
    """The same in full, for a tooltip."""
    if leading := leading_comparison(result):
        return f"{wording.ratio(leading)}, {wording.where(leading)}"
    return wording.skip_reason(result) or tallies.tally(result.trials)


def change(result: CheckResult) -> str:
    if result.change is Change.BETTER:
        return ", better"
    if result.defect:
        return ", a known defect"
    if result.change is Change.WORSE and result.hazard:
        return ", worse"
    return ", looks worse" if result.looks_worse or result.looks_heavier else ""


@dataclass(frozen=True)
class Alike:
    """The checks of one group that went alike on every stack."""

    words: GroupWords
    checks: list[str]
    tones: Counter[str]

    @property
    def tally(self) -> str:
        return ", ".join(f"{self.tones[name]} {word}" for name, word in _ALIKE.items() if self.tones[name])


def _differs(results: Sequence[CheckResult]) -> bool:
    """Or fails, which needs a look even if it does so everywhere."""
    tones = {tone(result) for result in results}
    if not tones <= set(_ALIKE) or any(result.change is Change.BETTER or result.shared for result in results):
        return True
    return len({(tone(result), result.worst) for result in results}) > 1


def rows(judgement: Judgement, checks: list[str]) -> tuple[list[str], list[Alike]]:
    """The checks that differ between the stacks, and the rest by group. A broken stack's skips are no difference."""
    differing, groups = [], []
    for words, names in traits.by_group(judgement.run.manifest, checks):
        alike: dict[str, str] = {}
        for name in names:
            results = [stack.checks[name] for stack in judgement.stacks if name in stack.checks]
            results = [result for result in results if result.trials or not result.stack_broken]
            if _differs(results):
                differing.append(name)
            else:
                alike[name] = tone(results[0]) if results else "skipped"
        if alike:
            groups.append(Alike(words, list(alike), Counter(alike.values())))
    return differing, groups


def _by_number(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)]


@dataclass(frozen=True)
class VersionGrid:
    """The stacks of one CUDA, by torch and NCCL."""

    cuda: str
    cells: dict[tuple[str, str], list[StackResult]]

    @property
    def torch(self) -> list[str]:
        return sorted({torch for torch, _ in self.cells}, key=_by_number)

    @property
    def nccl(self) -> list[str]:
        return sorted({nccl for _, nccl in self.cells}, key=_by_number)


def version_grids(judgement: Judgement) -> list[VersionGrid]:
    """A grid for each CUDA, if any of them has more than one cell."""
    cells: dict[str, dict[tuple[str, str], list[StackResult]]] = defaultdict(lambda: defaultdict(list))
    for stack in judgement.stacks:
        observed = {key: value for key, value in judgement.run.facts[stack.name].observed._asdict().items() if value}
        # A broken stack has shown nothing, so it is placed by what was asked for.
        known = stack.entry.versions | observed
        if not stack.entry.control and all(known.get(key) for key in ("torch", "cuda", "nccl_loaded")):
            cells[known["cuda"]][known["torch"].partition("+")[0], known["nccl_loaded"]].append(stack)
    if all(len(own) < 2 for own in cells.values()):
        return []
    return [VersionGrid(cuda, dict(cells[cuda])) for cuda in sorted(cells, key=_by_number)]
