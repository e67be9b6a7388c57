"""What the matrix as a whole says about a finding: how its stacks differ, and where that points."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from stackproof.diagnose.catalogue import Diagnosis
from stackproof.store import Run
from stackproof.system import units

COMPONENTS = {"torch": "torch", "cuda": "CUDA", "nccl_loaded": "NCCL", "python": "Python"}
SOCKETS = "NET/Socket"
# Fastest first. NCCL names a fabric after its plugin, so any other NET/ is one.
_SPEEDS = ("P2P", "GDRDMA", "SHM", "NET/(?!Socket)", SOCKETS)
RECORDER_ON_FROM = Version("2.11")
RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # the first that is set counts
# A few microseconds are lost in the time of any larger message.
RECORDER_SHOWS_BELOW = 32 << 20


@dataclass(frozen=True)
class Difference:
    kind: str  # version, library, transport, network, algorithm, variable or nccl.conf
    name: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        return f"{self.name}: {self.before or 'none'} \u2192 {self.after or 'none'}"


def _traits(run: Run, stack: str) -> dict[tuple[str, str], str | None]:
    facts = run.facts[stack]
    observed, chosen = facts.observed, facts.nccl_choices
    traits = {("version", title): observed.get(key) for key, title in COMPONENTS.items()}
    traits["version", "torch"] = (observed.get("torch") or "").partition("+cu")[0] or None
    traits["library", "NCCL linkage"] = observed.get("nccl_linkage")
    traits["transport", "transport"] = ", ".join(chosen.get("transports", []))
    traits["network", "network"] = chosen.get("network")
    traits["network", "network plugin"] = chosen.get("plugin")
    for entry in chosen.get("algorithms", []):
        where = f"{entry['collective'] or 'algorithm'} at {units.show_bytes(entry['bytes'])}"
        traits["algorithm", where] = " ".join(filter(None, (entry["algorithm"], entry["protocol"])))
    asked = run.entries[stack].env
    traits.update({("library", name): file for name, file in observed.get("libraries", {}).items()})
    traits.update({("variable", name): value for name, value in (observed.get("env", {}) | asked).items()})
    traits.update({("nccl.conf", f"{name} in nccl.conf"): v for name, v in observed.get("nccl_conf", {}).items()})
    return traits


def differences(run: Run, first: str, second: str) -> list[Difference]:
    if not (run.facts[first].observed and run.facts[second].observed):
        return []
    for name in {first, second} - set(run.derived):
        run.derived[name] = _traits(run, name)
    before, after = run.derived[first], run.derived[second]
    unequal = [key for key in before | after if (before.get(key) or None) != (after.get(key) or None)]
    found = [Difference(key[0], key[1], before.get(key), after.get(key)) for key in unequal]
    # What one stack's log does not show is unknown, not different.
    logged = run.facts[first].nccl_choices and run.facts[second].nccl_choices
    return [
        each
        for each in found
        if (each.kind != "network" or logged)
        and (each.kind not in ("transport", "algorithm") or (each.before and each.after))
    ]


def _transports(run: Run, stack: str) -> tuple[list[str], list[str]]:
    baseline = run.baseline_of(stack)
    return run.facts[baseline].nccl_choices.get("transports", []), run.facts[stack].nccl_choices.get("transports", [])


def socket_fallback(run: Run, stack: str) -> str | None:
    """Only channels count: NCCL names its network even when no channel uses it."""
    before, after = _transports(run, stack)
    if SOCKETS in after and before and SOCKETS not in before:
        return f"NCCL's channels go via {SOCKETS}, where the baseline's use {', '.join(before)}."
    return None


def _slowest(transports: list[str]) -> int:
    return max(next((n for n, word in enumerate(_SPEEDS) if re.search(word, name)), 0) for name in transports)


def _records_calls(run: Run, stack: str) -> bool:
    env = run.facts[stack].observed.get("env", {}) | run.entries[stack].env
    if given := [env[name] for name in RECORDER_VARIABLES if name in env]:
        return bool(given[0] != "0")
    release = _release(run, stack, "torch")
    return bool(release and release >= RECORDER_ON_FROM)


def _recorder_fits(run: Run, stack: str, sizes: Sequence[int]) -> bool:
    small = bool(sizes) and all(0 < size < RECORDER_SHOWS_BELOW for size in sizes)
    return small and _records_calls(run, stack) and not _records_calls(run, run.baseline_of(stack))


def of_slowdown(run: Run, stack: str, sizes: Sequence[int] = ()) -> Diagnosis:
    """`sizes` are those of the messages that are slower."""
    if text := socket_fallback(run, stack):
        return Diagnosis("socket-fallback", True, (text,))
    changed = differences(run, run.baseline_of(stack), stack)
    before, after = _transports(run, stack)
    direct_lost = any("GDRDMA" in name for name in before) and not any("GDRDMA" in name for name in after)
    if before and after and (_slowest(after) > _slowest(before) or direct_lost):
        return Diagnosis("transport-downgrade", True, tuple(str(d) for d in changed if d.kind == "transport"))
    theirs, ours = (run.facts[name].nccl_choices.get("causes", []) for name in (run.baseline_of(stack), stack))
    if logged := [each for each in ours if each["id"] not in (other["id"] for other in theirs)]:
        return Diagnosis.from_json(logged[0])
    algorithms = [each for each in changed if each.kind == "algorithm"]
    at_these_sizes = tuple(f" at {units.show_bytes(size)}" for size in sizes)
    if _recorder_fits(run, stack, sizes) and not any(each.name.endswith(at_these_sizes) for each in algorithms):
        evidence = "Only small messages are slower, and the flight recorder is on here and off on the baseline."
        return Diagnosis("flight-recorder-overhead", False, (evidence,))
    if algorithms:
        return Diagnosis("tuning-regression", False, tuple(map(str, algorithms[:3])))
    return Diagnosis()


@dataclass(frozen=True)
class Pointer:
    at: str  # host, stack, torch, CUDA, NCCL or variables
    text: str


def _release(run: Run, stack: str, key: str) -> Version | None:
    try:
        return Version(Version(run.facts[stack].observed.get(key) or "").base_version)
    except InvalidVersion:
        return None


def pointer(run: Run, stack: str, bad: list[str], good: list[str]) -> Pointer | None:
    """`good` stacks were clean for long enough to count as such."""
    if not good:
        others = [name for name in bad if any(each.kind == "version" for each in differences(run, stack, name))]
        tested = [name for name in run.facts if run.facts[name].observed]
        if others and len(bad) == len(tested):
            return Pointer("host", "It fails on every stack, which points at the host or at how the job is started.")
        return None
    kinds = ("version", "variable", "nccl.conf")
    gaps = {name: [each for each in differences(run, name, stack) if each.kind in kinds] for name in good}
    nearest = min(gaps, key=lambda name: len(gaps[name]))
    gap = gaps[nearest]
    if not gap:
        return None
    if len(gap) == 1 and gap[0].name in ("torch", "CUDA", "NCCL"):
        return Pointer(gap[0].name, f"It does not show on {nearest}, which differs only in {gap[0]}.")
    if all(each.kind != "version" for each in gap):
        listed = "; ".join(map(str, gap[:4]))
        return Pointer("variables", f"It does not show on {nearest}, which differs only in {listed}.")
    for key in ("torch", "nccl_loaded"):
        failing, clean = ([v for name in side if (v := _release(run, name, key))] for side in (bad, good))
        if len(failing) == len(bad) and len(clean) == len(good) and max(clean) < min(failing):
            since = f"{COMPONENTS[key]} {min(failing)}"
            return Pointer("stack", f"It shows from {since} on and not before, which points at the stack.")
    return Pointer("stack", f"It does not show on {nearest}, which points at the stack.")
