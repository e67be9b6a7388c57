"""The stacks that lie between two others, when one component changes and the rest stay."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from packaging.version import Version

from stackproof.errors import UsageError
from stackproof.stacks import catalog
from stackproof.stacks.spec import NGC, Stack, written
from stackproof.system.redact import masked
from stackproof_suites.protocol import Observed

# The cheapest to change comes first. torch is last, because the others come with it.
ORDER = ("env", "nccl", "packages", "cuda", "python", "torch", "ngc")


@dataclass(frozen=True)
class Stop:
    """One release on the way from the good stack to the bad one."""

    release: str
    stack: Stack


def _respelt(stack: Stack) -> Stack:
    """Return the stack with a spec that says what it now is."""
    return replace(stack, label=None, spec=written(stack))


def as_observed(stack: Stack, observed: Observed | None) -> Stack:
    """Add to an image the CUDA and the NCCL that a run found in it, so that its NCCL can be changed alone."""
    if stack.kind != "image" or not observed or observed.nccl_linkage != "dynamic":
        return stack
    return replace(stack, cuda=observed.cuda, found_nccl=observed.nccl_loaded)


def value(stack: Stack, component: str) -> str | None:
    """Return a stack's release of a component, where it is known."""
    if component == "env":
        return " ".join(f"{name}={text}" for name, text in sorted(stack.env.items()))
    if component == "packages":
        return " ".join([*stack.pip, *stack.requirements])
    if stack.kind != "built":
        if component == "nccl":
            return stack.nccl or stack.found_nccl
        ngc = NGC.fullmatch(stack.ref)
        return f"{ngc[1]}.{ngc[2]}" if ngc and component == "ngc" else None
    build = catalog.resolve(stack)
    cuda = build.cuda or ("cpu" if build.index == "cpu" else None)
    return {"torch": build.torch, "cuda": cuda, "nccl": build.nccl, "python": stack.python}.get(component)


def differing(good: Stack, bad: Stack) -> list[str]:
    """Return the components in which two stacks differ, the cheapest to change first."""
    same_origin = (good.kind, good.ref, good.dockerfile) == (bad.kind, bad.ref, bad.dockerfile)
    if not same_origin and not (value(good, "ngc") and value(bad, "ngc")):
        raise UsageError(
            f"Nothing lies between {good.name} and {bad.name}. Give two torch= stacks, two ngc: stacks, or one "
            "stack with two values of nccl= or two sets of env. variables; `matrix` compares any two."
        )
    components = [component for component in ORDER if value(good, component) != value(bad, component)]
    if not components:
        raise UsageError(f"{good.name} and {bad.name} are the same stack. Give two that differ.")
    return components


def changed(stack: Stack, component: str, release: str) -> Stack:
    """Return `stack` with another release of one component."""
    if component == "ngc":
        return _respelt(replace(stack, ref=re.sub(r":\d\d\.\d\d", f":{release}", stack.ref)))
    return _respelt(replace(stack, **{component: release}))  # type: ignore[arg-type]


def borrowing(stack: Stack, component: str, other: Stack) -> Stack | None:
    """Return `stack` with one component of `other`, where that can be asked for."""
    if component == "env":
        return _respelt(replace(stack, env=other.env))
    if component == "packages":
        return _respelt(replace(stack, pip=other.pip, requirements=other.requirements))
    release = value(other, component)
    return changed(stack, component, release) if release else None


def _releases(stack: Stack, component: str) -> Iterable[str]:
    if component == "ngc":
        return (f"{year:02}.{month:02}" for year in range(100) for month in range(1, 13))
    if stack.kind == "image":
        return catalog.nccl_for(stack.cuda)
    build = catalog.resolve(stack)
    if component == "nccl":
        return catalog.nccl_for(build.cuda)
    if component == "cuda":
        releases = [release for release in catalog.catalog().torch if build.torch in release.versions]
        return [variant.cuda for release in releases for variant in release.builds if variant.cuda]
    return catalog.torch_versions() if component == "torch" else [f"3.{minor}" for minor in range(6, 30)]


def _variables(good: Stack, bad: Stack) -> list[Stop]:
    """Make the bad stack's changes to the variables one by one."""
    env = good.env
    stops = [Stop("the good stack's variables", good)]
    for name in sorted(name for name in good.env | bad.env if good.env.get(name) != bad.env.get(name)):
        env = {key: text for key, text in env.items() if key != name}
        if name in bad.env:
            env[name] = bad.env[name]
        release = f"{name}={masked(env)[name]}" if name in env else f"{name} unset"
        stops.append(Stop(release, _respelt(replace(good, env=env))))
    return [*stops[:-1], Stop(stops[-1].release, bad)]


def line(good: Stack, bad: Stack, component: str) -> list[Stop]:
    """Return the stops from the good stack to the bad one, which may be the older."""
    if component == "env":
        return _variables(good, bad)
    first, last = (value(stack, component) or "default" for stack in (good, bad))
    inside: list[str] = []
    if component != "packages" and first[0].isdigit() and last[0].isdigit():
        low, high = sorted(map(Version, (first, last)))
        inside = [release for release in _releases(bad, component) if low < Version(release) < high]
        inside.sort(key=Version, reverse=Version(first) > Version(last))
    return [
        Stop(first, good),
        *(Stop(release, changed(bad, component, release)) for release in inside),
        Stop(last, bad),
    ]
