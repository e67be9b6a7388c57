"""The picture of a job that has left only files: its flight recorder's dumps and its logs."""

from collections.abc import Mapping
from dataclasses import replace

from stackproof.diagnose import failure, waits, watchdog
from stackproof.diagnose.catalogue import Diagnosis
from stackproof.diagnose.logs import Reader
from stackproof.diagnose.picture import Picture, Source, recorded_groups
from stackproof.diagnose.suspects import Blame, BlameKind
from stackproof_suites.evidence.counts import Groups


def _of_dumps(dumps: Mapping[int, Groups]) -> Blame | None:
    members = [rank for groups in dumps.values() for group in groups.values() for rank in group.members or ()]
    world = max([*dumps, *members], default=-1) + 1
    groups = recorded_groups(Source.RECORDER, dumps, world)
    return waits.judge(Picture([replace(group, complete=group.complete and bool(members)) for group in groups]))


def _of_lines(lines: watchdog.Lines) -> Blame | None:
    groups = recorded_groups(Source.WATCHDOG, lines.progress(), lines.least_size)
    return waits.judge(Picture([replace(group, complete=group.complete and bool(lines.size)) for group in groups]))


def explain(reader: Reader, dumps: Mapping[int, Groups]) -> tuple[Blame, list[Diagnosis]]:
    """Whom the ranks were waiting for, and the causes with the best first."""
    recorded = _of_dumps(dumps)
    found = [each for each in (recorded, _of_lines(reader.watchdog)) if each]
    # A rank that left no dump may still have left a line.
    found.sort(key=lambda each: each.kind is BlameKind.UNSEEN)
    told = found[0] if found else Blame()
    causes = reader.causes()
    shown = failure.of_blame(told)
    # A log may mix groups and restarts, so only dumps are proof.
    shown = replace(shown, definite=shown.definite and told is recorded)
    is_a_guess = told.kind is BlameKind.UNSEEN
    if not shown.known or (is_a_guess and reader.has_other_failure()):
        return told, causes
    leading = [cause for cause in causes if is_a_guess or not (shown.definite or reader.only_follows(cause))]
    best: dict[str, Diagnosis] = {}
    for cause in (*leading, shown, *causes):
        best.setdefault(cause.id, cause)
    return told, list(best.values())
