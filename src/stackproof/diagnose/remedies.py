"""Which settings are worth an experiment, and in which order."""

import functools
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.version import Version
from pydantic import BaseModel, ConfigDict

from stackproof.diagnose import stack_diff
from stackproof.diagnose.catalogue import Diagnosis, catalogue
from stackproof.store import Run, SettingChange, StackFacts
from stackproof.system.redact import MASK
from stackproof_suites.protocol import Network

TF32_OVERRIDE = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
_TUNABLE = re.compile(r"(?:NCCL|TORCH_NCCL|GLOO|FI|UCX)_(?!.*(?:VERSION|HOME|DEBUG))")


class Setting(BaseModel):
    model_config = ConfigDict(extra="forbid")

    env: dict[str, str] = {}
    larger_shm: bool = False
    backend: str | None = None
    nccl: str = "0"
    torch: str = "0"
    torch_before: str | None = None
    cures: list[str] = ["failure", "speed"]
    route: str = ""
    only_for: str | None = None


@functools.cache
def settings() -> list[Setting]:
    text = Path(__file__).with_name("remedies.toml").read_text(encoding="utf-8")
    return [Setting.model_validate(entry) for entry in tomllib.loads(text)["setting"]]


def _at_least(version: str | None, first: str) -> bool:
    # NGC's torch is an alpha of its release, and has that release's settings.
    release = re.match(r"\d+(?:\.\d+)*", version or "")
    return Version(release[0] if release else "0") >= Version(first)


def _means_something(setting: Setting, facts: StackFacts, backend: str) -> bool:
    observed = facts.observed
    if setting.backend not in (None, backend):
        return False
    if not (_at_least(observed.nccl_loaded, setting.nccl) and _at_least(observed.torch, setting.torch)):
        return False
    if setting.torch_before and _at_least(observed.torch, setting.torch_before):
        return False
    transports = facts.nccl_choices.transports if facts.nccl_choices else []
    if transports and not any(name.startswith(setting.route) for name in transports):
        return False
    # A container with loopback alone has no other interface to leave.
    unset_interface = any(name.endswith("_IFNAME") and name not in observed.env for name in setting.env)
    return not (unset_interface and facts.network == Network.LOOPBACK_ONLY)


def _for_the_network(env: dict[str, str], facts: StackFacts) -> dict[str, str]:
    """Return the variables with the interface of the default route in place of loopback, across nodes."""
    interface = facts.observed.interface
    if len(facts.nodes) < 2 or not interface:
        return dict(env)
    return {name: interface if value == "lo" else value for name, value in env.items()}


def _undoing(run: Run, stack: str) -> Iterator[SettingChange]:
    """Give the stack the baseline's precision, and the baseline's value of each tuning variable that differs."""
    baseline = run.baseline_of(stack)
    for difference in stack_diff.differences(run, baseline, stack):
        if difference.kind is stack_diff.Kind.PRECISION:
            yield SettingChange(env={TF32_OVERRIDE: "1" if difference.before == "TF32" else "0"})
    for setting in stack_diff.setting_differences(run, baseline, stack):
        value = setting.before
        if not value and setting.name.endswith("_DISABLE"):
            value = "0"
        if _TUNABLE.match(setting.name) and value and MASK not in value:
            yield SettingChange(env={setting.name: value})


def _usable(
    run: Run, stack: str, causes: Sequence[Diagnosis], cures: str, larger_shm: str | None
) -> list[SettingChange]:
    """Return the settings of remedies.toml that could make a difference to this stack."""
    facts = run.facts[stack]
    backend = "nccl" if run.manifest.device == "cuda" else "gloo"
    suspected = [cause.id for cause in causes]
    changes = []
    for setting in settings():
        if cures not in setting.cures or not _means_something(setting, facts, backend):
            continue
        if setting.only_for and setting.only_for not in suspected:
            continue
        if setting.larger_shm and not larger_shm:
            continue
        shm_size = larger_shm if setting.larger_shm else None
        changes.append(SettingChange(env=_for_the_network(setting.env, facts), shm_size=shm_size))
    return changes


def _called_for(causes: Sequence[Diagnosis], cures: str) -> list[str]:
    """Return the names of the settings that are known to cure these causes."""
    names: list[str] = []
    for cause in causes:
        if cause.known:
            entry = catalogue().causes[cause.id]
            names += entry.cured_by_speed if cures == "speed" else entry.cured_by
    return names


def worth_trying(
    run: Run, stack: str, causes: Sequence[Diagnosis], cures: str, larger_shm: str | None
) -> list[SettingChange]:
    """Return what the causes call for, then what the baseline has, then the rest unless the cause is certain."""
    usable = _usable(run, stack, causes, cures, larger_shm)
    first = [change for name in _called_for(causes, cures) for change in usable if change.key == name]
    ordered = [*first, *_undoing(run, stack)]
    certain = cures == "failure" and first and causes[0].definite
    if not certain:
        ordered += usable
    observed = run.facts[stack].observed
    already_set = observed.nccl_conf | observed.env
    by_label = {}
    for change in ordered:
        if change.shm_size or not change.env.items() <= already_set.items():
            by_label[change.label] = change
    return list(by_label.values())
