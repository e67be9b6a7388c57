"""Corrects the ranks' counts of collectives by each other's."""

from typing import Dict, List, Optional, Sequence, Tuple

from stackproof_suites.protocol import GroupProgress, RankSnapshot

Groups = Dict[str, GroupProgress]
GroupKey = Tuple[str, Optional[int]]


def key(title: str, group: GroupProgress) -> GroupKey:
    """Identify a group by its title and its first member, since the parts of a split group may share a title."""
    return title, group.members[0] if group.members else None


def clamped(ranks: Sequence[Groups]) -> List[Groups]:
    """Count no call as done before all members have entered it: a call that returned may only be queued."""
    entered_by_all: Dict[GroupKey, int] = {}
    for groups in ranks:
        for title, group in groups.items():
            so_far = entered_by_all.get(key(title, group), group.entered)
            entered_by_all[key(title, group)] = min(so_far, group.entered)

    def clamp(title: str, group: GroupProgress) -> GroupProgress:
        return group._replace(done=min(group.done, entered_by_all[key(title, group)]))

    return [{title: clamp(title, group) for title, group in groups.items()} for groups in ranks]


def any_unfinished(ranks: Sequence[RankSnapshot]) -> bool:
    """Tell whether a rank is in a collective that is not done, by its own count or by its flight recorder."""
    recorded = clamped([rank.recorded or {} for rank in ranks])
    counted = [rank.groups for rank in ranks]
    return any(group.unfinished for groups in recorded + counted for group in groups.values())
