"""Why a package does not load: a pin that the stack does not meet, another ABI, or another CUDA."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from stackproof.diagnose.catalogue import Diagnosis
from stackproof.diagnose.logs import causes_in
from stackproof.store import StackFacts
from stackproof_suites.protocol import FailedPart


def _is_met(requirement: Requirement, version: str) -> bool:
    # NGC's torch is an alpha of its release, and stands for that release.
    spellings = (version, Version(version).base_version)
    return any(requirement.specifier.contains(spelling, prereleases=True) for spelling in spellings)


def _unmet(part: FailedPart, installed: Mapping[str, str], python: str | None) -> Iterator[tuple[str, str]]:
    """Yield each requirement of a package that the stack does not meet: its name, and a sentence about it."""
    environment = {"extra": "torch"}
    if python:
        environment |= {"python_full_version": python, "python_version": ".".join(python.split(".")[:2])}
    package = f"{part.name} {installed.get(part.name, '')}".strip()
    for text in part.requires:
        with contextlib.suppress(ValueError, KeyError):  # metadata may hold anything
            requirement = Requirement(text)
            name = canonicalize_name(requirement.name)
            applies = not requirement.marker or requirement.marker.evaluate(environment)
            if applies and name in installed and not _is_met(requirement, installed[name]):
                pin = f"{name}{requirement.specifier}"
                yield name, f"{package} requires {pin}, and the stack has {name} {installed[name]}."


def causes(facts: StackFacts, parts: Sequence[FailedPart]) -> list[Diagnosis]:
    """Return the causes of these packages' failures, the best first."""
    installed = facts.package_versions
    if facts.observed.torch:
        installed["torch"] = facts.observed.torch
    unmet = [pin for part in parts for pin in _unmet(part, installed, facts.observed.python)]
    of_torch = tuple(sentence for name, sentence in unmet if name == "torch")
    of_others = tuple(sentence for name, sentence in unmet if name != "torch")
    ordered = [Diagnosis("package-pin", True, of_torch)] if of_torch else []
    ordered += causes_in([part.text for part in parts])
    if of_others and not of_torch:
        ordered.append(Diagnosis("package-pin", False, of_others))
    return ordered
