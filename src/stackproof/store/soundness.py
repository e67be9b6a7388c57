"""What a stored run must satisfy beyond the types of its fields, so that damage is refused by name and never judged."""

from collections.abc import Iterable
from datetime import datetime

from stackproof.store.records import Attempt, End, Manifest, Pair, Record, Recovery, Trial

LARGEST = 1e18  # no time, size or count comes near it, and its square is still a number
MOST_RANKS = 1 << 20
_LARGEST_OF_ANY_KIND = 1e30
# A loss that is no number is a finding. The others have rules of their own.
_MEASURED = ("training", "samples", "rows")


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _amounts(what: str, values: Iterable[float | None]) -> None:
    # NaN fails every comparison.
    _require(all(value is None or 0 <= value < LARGEST for value in values), f"{what} is negative, huge or no number")


def check_numbers(value: object, field: str = "") -> None:
    """Raises ValueError for a record, as it is stored, with a number that nothing could have measured."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if not isinstance(inner, str) and key not in _MEASURED:
                check_numbers(inner, key)
    elif isinstance(value, list):
        for inner in value:
            check_numbers(inner, field)
    elif isinstance(value, int | float) and not abs(value) < _LARGEST_OF_ANY_KIND:
        raise ValueError(f"{field} is huge or no number")


def check_manifest(manifest: Manifest) -> None:
    """Raise ValueError if run.json contradicts itself."""
    names = [entry.name for entry in manifest.stacks]
    _require(names and len(set(names)) == len(names), "it has no stacks, or two of one name")
    _require(all(entry.against in (None, *names) for entry in manifest.stacks), "a stack's baseline is not in it")
    _amounts("its threshold", [manifest.threshold])
    try:
        datetime.fromisoformat(manifest.started)
    except ValueError:
        raise ValueError("started is no time") from None


def _check_trial(trial: Trial) -> None:
    _require(0 <= trial.ranks <= MOST_RANKS and 0 < trial.nodes <= MOST_RANKS, "its ranks or nodes are out of range")
    _require(len(trial.pair) == len(set(trial.pair)) in (0, 2), "its pair is not two GPUs")
    _require(all(rank.timeline.marks for rank in trial.evidence.ranks if rank.timeline), "a timeline is empty")
    for sample in trial.samples:
        _require(sample.times_us, "times_us is empty")
        # A run has millions of these, so they are not looked at one by one.
        _amounts("a time in times_us", [min(sample.times_us), sum(sample.times_us)])
        _amounts("a sample's size or bus factor", [sample.bytes, sample.bus_factor])
    for kernel in trial.kernels:
        _require(kernel.times_us, "a kernel's times_us is empty")
        _amounts("a kernel's time", kernel.times_us)
    for row in trial.rows:
        _amounts("a row's size or time", [row["bytes"], row["time_us"]])
    _require(
        all(len(readings.held) > 1 and readings.repeats > 0 for readings in trial.readings), "its readings are too few"
    )


def check_record(record: Record, manifest: Manifest) -> None:
    """Raise ValueError if a record does not fit its run, or holds an impossible figure."""
    stack = getattr(record, "stack", None)
    _require(stack is None or any(entry.name == stack for entry in manifest.stacks), f"the run has no stack {stack!r}")
    match record:
        case Trial():
            _check_trial(record)
        case Attempt() | Pair():
            _amounts("time_us", [record.time_us])
        case Recovery():
            _amounts("after_s", [record.after_s])
        case End():
            _amounts("seconds", [record.seconds])
