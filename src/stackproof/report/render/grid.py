"""The grids of the page: each check on each stack, and each torch with each NCCL."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.judge import traits
from stackproof.judge.enums import Change, Verdict
from stackproof.report.render.findings import Checks
from stackproof.report.summary import Check, Stack, Summary
from stackproof.store import GroupWords, Manifest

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


@dataclass(frozen=True)
class Alike:
    """The checks of one group that went alike on every stack."""

    words: GroupWords
    checks: list[str]
    tones: Counter[str]
    provisional: bool

    @property
    def tally(self) -> str:
        words = _ALIKE | {"skipped": "skipped or still to run"} if self.provisional else _ALIKE
        return ", ".join(f"{self.tones[name]} {word}" for name, word in words.items() if self.tones[name])


def _needs_a_look(checks: Sequence[Check]) -> bool:
    """Tell whether a check went differently between the stacks, or went badly on any."""
    if any(check.tone not in _ALIKE or check.change is Change.BETTER for check in checks):
        return True
    return len({(check.tone, check.worst) for check in checks}) > 1


def _across_stacks(summary: Summary, checks: Checks, name: str) -> list[Check]:
    """Return one check's results. That a broken stack skipped it is no difference, so such a result is left out."""
    results = []
    for stack in summary.stacks:
        check = checks[stack.name].get(name)
        if check and (check.trials or stack.verdict is not Verdict.BROKEN):
            results.append(check)
    return results


def rows(summary: Summary, manifest: Manifest, checks: Checks, names: list[str]) -> tuple[list[str], list[Alike]]:
    """Return the checks that need a look, and the rest by group."""
    shared_faults = {name for stack in summary.stacks for name in stack.shared_faults}
    differing = []
    groups = []
    for words, members in traits.by_group(manifest, names):
        tones: dict[str, str] = {}
        for name in members:
            results = _across_stacks(summary, checks, name)
            if name in shared_faults or _needs_a_look(results):
                differing.append(name)
            else:
                tones[name] = results[0].tone if results else "skipped"
        if tones:
            groups.append(Alike(words, list(tones), Counter(tones.values()), summary.provisional))
    return differing, groups


def _by_number(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)]


@dataclass(frozen=True)
class VersionGrid:
    """The stacks of one CUDA, by torch and NCCL."""

    cuda: str
    cells: dict[tuple[str, str], list[Stack]]

    @property
    def torch(self) -> list[str]:
        return sorted({torch for torch, _ in self.cells}, key=_by_number)

    @property
    def nccl(self) -> list[str]:
        return sorted({nccl for _, nccl in self.cells}, key=_by_number)


def version_grids(summary: Summary, manifest: Manifest) -> list[VersionGrid]:
    """Make a grid for each CUDA, if any of them has more than one cell."""
    by_cuda: dict[str, dict[tuple[str, str], list[Stack]]] = defaultdict(lambda: defaultdict(list))
    for stack, entry in zip(summary.stacks, manifest.stacks, strict=True):
        # A broken stack has shown nothing, so it is placed by what was asked for.
        torch = stack.observed.torch or entry.versions.get("torch")
        cuda = stack.observed.cuda or entry.versions.get("cuda")
        nccl = stack.observed.nccl_loaded or entry.versions.get("nccl_loaded")
        if torch and cuda and nccl and not stack.control:
            by_cuda[cuda][torch.partition("+")[0], nccl].append(stack)
    if all(len(cells) < 2 for cells in by_cuda.values()):
        return []
    return [VersionGrid(cuda, dict(by_cuda[cuda])) for cuda in sorted(by_cuda, key=_by_number)]
