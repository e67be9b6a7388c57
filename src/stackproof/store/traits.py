"""Copies what the checks declare into a run, which can then be judged without them."""

from collections.abc import Iterable

from stackproof.store import GroupWords, Manifest, Traits
from stackproof_suites.api import registry


def declare(manifest: Manifest, checks: Iterable[registry.Check]) -> Manifest:
    """Adds the traits and the groups of these checks, and of the plain start."""
    for check in (*checks, registry.plain_start()):
        manifest.traits[check.name] = Traits(
            must_be_ok=check.must_be_ok,
            should_work=check.should_work,
            undefined=check.undefined,
            vital=check.vital,
            timing=check.timing,
            essential=check.essential,
            plain_start=check.plain_start,
            hands_over=check.hands_over,
            own_job=check.is_workload,
            alone=check.alone,
            on_pairs=check.on_pairs,
            imports_packages=check.imports_packages,
        )
    groups = {registry.group_of(name.partition("/")[0]) for name in manifest.traits}
    for group in sorted(groups, key=lambda group: (group.place, group.name)):
        manifest.groups.setdefault(group.name, GroupWords(title=group.title, noun=group.noun))
    return manifest
