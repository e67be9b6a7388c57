"""Save a training job for the other stacks, and resume the one that the host has handed over from another.

Beside its checkpoint, a stack writes as JSON what it saved and where its next step led. The reader must find the same.
"""

import os
import pickle
from typing import Any, Dict, List, Optional

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.patterns import Mismatch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.train import folders, reference, upgrade_job
from stackproof_suites.checks.train.reference import EXPECT_S
from stackproof_suites.checks.train.upgrade_formats import FORMATS, UNSAFE_LOAD, Problems
from stackproof_suites.checks.train.upgrade_job import STEPS_BEFORE_SAVING, Job
from stackproof_suites.protocol import FailedPart, Written
from stackproof_suites.system import events

EXPECTED = "expected.json"
SETTINGS = "settings"  # the name under which a job's own objects are handed over
SETTINGS_FILE = "settings.pt"
AFTER_THE_STEP = " after the next step"
Differences = Dict[str, Optional[Mismatch]]


def _difference(actual: Any, saved: Any) -> Optional[Mismatch]:
    """Compare two of the values that `values_of` gives."""
    if isinstance(actual, list) and isinstance(saved, list) and actual[:2] == saved[:2]:
        for place, (right, got) in enumerate(zip(saved[2], actual[2])):
            if right != got:
                return Mismatch(place, repr(right), repr(got))
    return None if _single(actual) == _single(saved) else Mismatch(0, repr(saved)[:80], repr(actual)[:80])


def _single(value: Any) -> Any:
    """Take a tensor of one element for its number. Releases differ in which of the two an optimizer's step is."""
    return value[2][0] if isinstance(value, list) and not value[1] else value


def _resume(rank: Rank, name: str, folder: str, problems: Problems) -> Differences:
    """Load a checkpoint into a new job, and take a step. Return how each value differs from the writer's."""
    expected = events.load(os.path.join(folder, EXPECTED))
    with rank.collective("load a checkpoint", expect_s=EXPECT_S):
        job = Job(rank, seed=1)
        loaded = upgrade_job.values_of(FORMATS[name].load(rank, job, folder, problems))
        job.step(STEPS_BEFORE_SAVING)
    # A release may drop a key of its own, and the step shows whether that matters.
    differences = {
        path: _difference(loaded[path], saved) for path, saved in expected["saved"].items() if path in loaded
    }
    for what, numbers in job.outcome().items():
        right = torch.tensor(expected["next"][what])
        differences[what + AFTER_THE_STEP] = reference.mismatch(torch.tensor(numbers), right)
    return differences


def _write(rank: Rank, name: str) -> Written:
    """Save, and find out which values this stack itself reads back. Only those are held against another."""
    folder = folders.new(rank, f"own {name}")
    with rank.collective("save a checkpoint", expect_s=EXPECT_S):
        job = Job(rank, seed=0)
        for number in range(STEPS_BEFORE_SAVING):
            job.step(number)
        saved = upgrade_job.values_of(FORMATS[name].save(rank, job, folder))
        job.step(STEPS_BEFORE_SAVING)
    if rank.rank == 0:
        events.publish(os.path.join(folder, EXPECTED), {"saved": saved, "next": job.outcome()})
    folders.spread(rank, folder)
    differences = _resume(rank, name, folder, {})
    unsound = [path for path, difference in differences.items() if difference]
    if unsound:
        more = f" and {len(unsound) - 3} more" if len(unsound) > 3 else ""
        rank.note(f"from its own {name} it does not restore {', '.join(unsound[:3])}{more}")
    return Written(name, folders.pack(folder), [path for path in differences if path not in unsound])


def _read(rank: Rank, handed: Written, folder: str) -> None:
    problems: Problems = {}
    for path, difference in _resume(rank, handed.name, folder, problems).items():
        # Where a key was missing, the step may differ for that reason. What was loaded must still be right.
        follows_from_a_problem = problems and path.endswith(AFTER_THE_STEP)
        if difference and path in handed.verified and not follows_from_a_problem:
            rank.wrong(f"{path}, from the other stack's {handed.name}", difference)
    for part, problem in problems.items():
        rank.fails(FailedPart(f"loading the {part} from the other stack's {handed.name}", problem))


def _why_settings_do_not_load(folder: str) -> Optional[str]:
    """Say what keeps the objects from loading, and what mends that."""
    try:
        torch.load(os.path.join(folder, SETTINGS_FILE))
    except pickle.UnpicklingError:
        return f"torch.load refuses them, as it takes only weights by default. For your own files, call `{UNSAFE_LOAD}`"
    except (ImportError, AttributeError) as error:
        return f"{optional.first_line(error)}. Install the package that they are from, in the baseline's release"
    return None


def _write_settings(rank: Rank) -> Written:
    folder = folders.new(rank, "own settings")
    torch.save(upgrade_job.settings(), os.path.join(folder, SETTINGS_FILE))
    return Written(SETTINGS, folders.pack(folder), [] if _why_settings_do_not_load(folder) else [SETTINGS])


def _read_settings(rank: Rank, handed: Written, folder: str) -> None:
    """Warn if the objects load in the stack that wrote them, and not here. Only the team can know if it saves such."""
    problem = _why_settings_do_not_load(folder) if handed.verified else None
    if problem:
        rank.caveat(f"Checkpoints that hold a job's own objects, such as its arguments, no longer load: {problem}.")


def run(rank: Rank) -> None:
    written: List[Written] = []
    for name in FORMATS:
        try:
            written.append(_write(rank, name))
            rank.shows(name)
        except Missing as error:
            rank.note(f"{name} left out: {error}")
    if rank.rank == 0:
        rank.hand_over([*written, _write_settings(rank)])
    for handed in rank.params.handed.get(rank.check, []):
        folder = folders.new(rank, f"handed {handed.name}")
        folders.unpack(rank, handed.files, folder)
        if handed.name == SETTINGS:
            _read_settings(rank, handed, folder)
        else:
            _read(rank, handed, folder)
