"""What the matrix as a whole says about a finding: how its stacks differ, and where that points."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from packaging.version import InvalidVersion, Version

from stackproof.diagnose.catalogue import Diagnosis
from stackproof.store import NcclChoices, Run
from stackproof.system import units

COMPONENTS = {"torch": "torch", "cuda": "CUDA", "nccl_loaded": "NCCL", "python": "Python"}
LISTED_SETTINGS = 4
SOCKETS = "NET/Socket"
# Fastest first. NCCL names a fabric after its plugin, so any other NET/ is one.
_SPEEDS = ("P2P", "GDRDMA", "SHM", "NET/(?!Socket)", SOCKETS)
_NOT_LOGGED = NcclChoices()
RECORDER_ON_FROM = Version("2.11")
RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # the first that is set counts
# A few microseconds are lost in the time of any larger message.
RECORDER_SHOWS_BELOW = 32 << 20


class Kind(StrEnum):
    VERSION = "version"
    LIBRARY = "library"
    PRECISION = "precision"
    TRANSPORT = "transport"
    NETWORK = "network"
    ALGORITHM = "algorithm"
    VARIABLE = "variable"
    NCCL_CONF = "nccl.conf"
    DEFAULT = "default"
    PACKAGE = "package"


Description = dict[tuple[Kind, str], str | None]  # a stack's values, by their kinds and names
Describe = Callable[[Run, str], Description]


@dataclass(frozen=True)
class Difference:
    kind: Kind
    name: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        return f"{self.name}: {self.before or 'none'} \u2192 {self.after or 'none'}"


def _choices(run: Run, stack: str) -> NcclChoices:
    return run.facts[stack].nccl_choices or _NOT_LOGGED


def _variables(run: Run, stack: str) -> dict[str, str]:
    return run.facts[stack].observed.env | run.entries[stack].env


def _settings(run: Run, stack: str) -> Description:
    """Return what a stack's environment and its nccl.conf set, by the names of the variables."""
    values: Description = {}
    for name, value in _variables(run, stack).items():
        values[Kind.VARIABLE, name] = value
    for name, value in run.facts[stack].observed.nccl_conf.items():
        values[Kind.NCCL_CONF, name] = value
    return values


def _configuration(run: Run, stack: str) -> Description:
    """Return what a stack is made of and how it is set, by the names that a report shows."""
    observed = run.facts[stack].observed
    values: Description = {(Kind.VERSION, title): getattr(observed, field) for field, title in COMPONENTS.items()}
    values[Kind.VERSION, COMPONENTS["torch"]] = (observed.torch or "").partition("+cu")[0]
    for (kind, name), value in _settings(run, stack).items():
        title = f"{name} in nccl.conf" if kind is Kind.NCCL_CONF else name
        values[kind, title] = value
    return values


def _behaviour(run: Run, stack: str) -> Description:
    """Return what a stack loaded, and what its NCCL chose."""
    observed = run.facts[stack].observed
    chosen = _choices(run, stack)
    values: Description = {
        (Kind.LIBRARY, "NCCL linkage"): observed.nccl_linkage,
        (Kind.PRECISION, "float32 matrix products"): observed.matmul_precision,
        (Kind.TRANSPORT, "transport"): ", ".join(chosen.transports),
        (Kind.NETWORK, "network"): chosen.network,
        (Kind.NETWORK, "network plugin"): chosen.plugin,
    }
    for choice in chosen.algorithms:
        where = f"{choice.collective or 'algorithm'} at {units.show_bytes(choice.bytes)}"
        values[Kind.ALGORITHM, where] = " ".join(word for word in (choice.algorithm, choice.protocol) if word)
    values.update(
        {(Kind.LIBRARY, name): file for name, file in (observed.kernel_libraries | observed.libraries).items()}
    )
    return values


def _compared(run: Run, first: str, second: str, describe: Describe) -> list[Difference]:
    if not (run.facts[first].was_observed and run.facts[second].was_observed):
        return []
    first_values = describe(run, first)
    second_values = describe(run, second)
    changes = []
    for kind, name in first_values | second_values:
        before = first_values.get((kind, name)) or None
        after = second_values.get((kind, name)) or None
        if before != after:
            changes.append(Difference(kind, name, before, after))
    return changes


def differences(run: Run, first: str, second: str) -> list[Difference]:
    """Return how the second stack differs from the first: versions, then behaviour, then settings."""
    both_logged = run.facts[first].nccl_choices and run.facts[second].nccl_choices
    kernel_libraries = [run.facts[stack].observed.kernel_libraries for stack in (first, second)]

    def is_known(change: Difference) -> bool:
        """Tell whether both sides are known. What one stack's log does not show is unknown, not different."""
        if change.kind in (Kind.PRECISION, Kind.TRANSPORT, Kind.ALGORITHM):
            return bool(change.before and change.after)
        if change.name in kernel_libraries[0] | kernel_libraries[1]:
            return all(kernel_libraries)
        return change.kind is not Kind.NETWORK or bool(both_logged)

    configuration = _compared(run, first, second, _configuration)
    versions = [change for change in configuration if change.kind is Kind.VERSION]
    behaviour = [change for change in _compared(run, first, second, _behaviour) if is_known(change)]
    return versions + behaviour + [change for change in configuration if change.kind is not Kind.VERSION]


def _defaults(run: Run, stack: str) -> Description:
    return {(Kind.DEFAULT, name): value for name, value in run.facts[stack].observed.defaults.items()}


def _packages(run: Run, stack: str) -> Description:
    return {(Kind.PACKAGE, name): version or "installed" for name, version in run.facts[stack].package_versions.items()}


def image_differences(run: Run, first: str, second: str) -> list[Difference]:
    """Return the defaults of torch that have changed, and the packages that were added, removed or changed."""
    defaults = [change for change in _compared(run, first, second, _defaults) if change.before and change.after]
    both_list_packages = run.facts[first].package_versions and run.facts[second].package_versions
    packages = _compared(run, first, second, _packages) if both_list_packages else []
    return [*defaults, *sorted(packages, key=lambda change: change.name)]


def setting_differences(run: Run, first: str, second: str) -> list[Difference]:
    """Return the settings in which two stacks differ. Each is named by its variable alone, wherever that is set."""
    return _compared(run, first, second, _settings)


def socket_fallback(run: Run, stack: str) -> str | None:
    """Say so if a stack's channels use sockets and the baseline's do not. The network that NCCL names is no proof."""
    before = _choices(run, run.baseline_of(stack)).transports
    if SOCKETS in _choices(run, stack).transports and before and SOCKETS not in before:
        return f"NCCL's channels go via {SOCKETS}, where the baseline's use {', '.join(before)}."
    return None


def _slowness(transport: str) -> int:
    return next((place for place, pattern in enumerate(_SPEEDS) if re.search(pattern, transport)), 0)


def _is_downgrade(before: Sequence[str], after: Sequence[str]) -> bool:
    if not (before and after):
        return False
    direct_lost = any("GDRDMA" in name for name in before) and not any("GDRDMA" in name for name in after)
    return direct_lost or max(map(_slowness, after)) > max(map(_slowness, before))


def _release(run: Run, stack: str, field: str) -> Version | None:
    try:
        return Version(Version(getattr(run.facts[stack].observed, field) or "").base_version)
    except InvalidVersion:
        return None


def _records_calls(run: Run, stack: str) -> bool:
    """Tell whether torch's flight recorder is on."""
    env = _variables(run, stack)
    given = [env[name] for name in RECORDER_VARIABLES if name in env]
    if given:
        return given[0] != "0"
    release = _release(run, stack, "torch")
    return bool(release and release >= RECORDER_ON_FROM)


def _recorder_fits(run: Run, stack: str, sizes: Sequence[int]) -> bool:
    small = bool(sizes) and all(0 < size < RECORDER_SHOWS_BELOW for size in sizes)
    return small and _records_calls(run, stack) and not _records_calls(run, run.baseline_of(stack))


def _algorithms_at(chosen: NcclChoices, sizes: Sequence[int]) -> dict[object, object]:
    return {(choice.collective, choice.bytes): choice for choice in chosen.algorithms if choice.bytes in sizes}


def _is_retuned(baseline: NcclChoices, candidate: NcclChoices, sizes: Sequence[int]) -> bool:
    """Tell whether NCCL chose differently at one of these sizes, where both stacks logged a choice."""
    before = _algorithms_at(baseline, sizes)
    after = _algorithms_at(candidate, sizes)
    return any(before[message] != after[message] for message in before.keys() & after.keys())


def of_slowdown(run: Run, stack: str, sizes: Sequence[int] = (), own_job: bool = False) -> Diagnosis:
    """Return the likeliest cause of a slowdown. `sizes` are those of the messages that are slower."""
    if text := socket_fallback(run, stack):
        return Diagnosis("socket-fallback", True, (text,))
    changes = differences(run, run.baseline_of(stack), stack)
    baseline = _choices(run, run.baseline_of(stack))
    candidate = _choices(run, stack)

    if _is_downgrade(baseline.transports, candidate.transports):
        transports = [str(change) for change in changes if change.kind is Kind.TRANSPORT]
        return Diagnosis("transport-downgrade", True, tuple(transports))

    baselines_causes = {cause.id for cause in baseline.causes}
    for cause in candidate.causes:
        if cause.id not in baselines_causes:
            return Diagnosis.from_log_cause(cause)

    lost_tf32 = [str(change) for change in changes if change.kind is Kind.PRECISION and change.before == "TF32"]
    if lost_tf32 and own_job:  # stackproof's own steps set their precision
        return Diagnosis("tf32-off", False, tuple(lost_tf32))

    if _recorder_fits(run, stack, sizes) and not _is_retuned(baseline, candidate, sizes):
        evidence = "Only small messages are slower, and the flight recorder is on here and off on the baseline."
        return Diagnosis("flight-recorder-overhead", False, (evidence,))

    algorithms = [str(change) for change in changes if change.kind is Kind.ALGORITHM]
    if algorithms:
        return Diagnosis("tuning-regression", False, tuple(algorithms[:3]))
    return Diagnosis()


@dataclass(frozen=True)
class Pointer:
    """Where the stacks that show a finding, and those that do not, put the blame."""

    at: str  # host, node, stack, torch, CUDA, NCCL, variables or mixed
    text: str


def _at_the_host(run: Run, stack: str, bad: Sequence[str]) -> Pointer | None:
    changes = [change for name in bad for change in _compared(run, stack, name, _configuration)]
    tested = [name for name, facts in run.facts.items() if facts.was_observed]
    if len(bad) == len(tested) and any(change.kind is Kind.VERSION for change in changes):
        return Pointer("host", "It fails on every stack, which points at the host or at how the job is started.")
    return None


def _first_bad_release(run: Run, bad: Sequence[str], good: Sequence[str], field: str) -> Version | None:
    """Return the oldest release among the bad stacks, if every good stack's is older still."""
    failing = [release for name in bad if (release := _release(run, name, field))]
    clean = [release for name in good if (release := _release(run, name, field))]
    if len(failing) == len(bad) and len(clean) == len(good) and max(clean) < min(failing):
        return min(failing)
    return None


def _repeats_a_version(setting: Difference) -> bool:
    """Tell whether it is a variable like an image's NCCL_VERSION, which sets nothing."""
    return setting.kind is Kind.VARIABLE and setting.name.endswith("_VERSION")


def _at_the_stack(run: Run, nearest: str, bad: Sequence[str], good: Sequence[str]) -> Pointer:
    for field in ("torch", "nccl_loaded"):
        if release := _first_bad_release(run, bad, good, field):
            since = f"{COMPONENTS[field]} {release}"
            return Pointer("stack", f"It shows from {since} on and not before, which points at the stack.")
    return Pointer("stack", f"It does not show on {nearest}, which points at the stack.")


def pointer(run: Run, stack: str, bad: list[str], good: list[str]) -> Pointer | None:
    """Compare a stack that shows a finding with the most similar of those that were clean for long enough."""
    if not good:
        return _at_the_host(run, stack, bad)
    changes_from = {name: _compared(run, name, stack, _configuration) for name in good}
    nearest = min(good, key=lambda name: len(changes_from[name]))
    changes = changes_from[nearest]
    if not changes:
        return None
    versions = [change for change in changes if change.kind is Kind.VERSION]
    settings = [change for change in changes if change.kind is not Kind.VERSION]

    if not versions:
        listed = "; ".join(map(str, settings[:LISTED_SETTINGS]))
        return Pointer("variables", f"It does not show on {nearest}, which differs only in {listed}.")
    if len(changes) == 1 and versions[0].name != COMPONENTS["python"]:
        return Pointer(versions[0].name, f"It does not show on {nearest}, which differs only in {versions[0]}.")
    settings = [setting for setting in settings if not _repeats_a_version(setting)]
    if settings:
        components = " and ".join(version.name for version in versions)
        listed = "; ".join(map(str, settings[:LISTED_SETTINGS]))
        text = f"It does not show on {nearest}, which differs in {components}, and also in {listed}."
        return Pointer("mixed", f"{text} Either may be the cause, so run again with the same settings on both.")
    return _at_the_stack(run, nearest, bad, good)
