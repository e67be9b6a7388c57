"""What a run across nodes says about the nodes themselves."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from stackproof.diagnose.stack_diff import SOCKETS
from stackproof.store import Pair, Run

SURVEY = "nodes/survey"
# Pairs of healthy nodes differ by a switch hop or two, and on CPU by whatever else runs.
SLOW_FACTOR = {"cuda": 1.3, "cpu": 2.0}
_COMPARED = {"driver": "driver", "nccl_loaded": "NCCL", "plugin": "network plugin", "gpus": "GPUs"}


def _culprits(run: Run, pairs: Sequence[Pair]) -> dict[int, str]:
    """Nodes that are bad with every partner, two at least, while some pair without them is good."""
    tries: dict[tuple[int, int], list[Pair]] = defaultdict(list)
    for pair in pairs:
        tries[pair.members].append(pair)
    failed = {members for members, own in tries.items() if any(pair.outcome != "ok" for pair in own)}
    # A pair's best time counts, since noise only ever adds.
    best = {m: min(times) for m, own in tries.items() if (times := [pair.time_us for pair in own if pair.time_us])}
    usual = sorted(best.values())[(len(best) - 1) // 4] if best else 0
    slow = {members for members, time in best.items() if time > SLOW_FACTOR[run.manifest.device] * usual}
    found = {}
    for node in {node for members in tries for node in members} if set(tries) - failed - slow else ():
        own = {members for members in tries if node in members}
        if len(own) > 1 and own <= failed:
            found[node] = f"fails with each of its {len(own)} partners"
        elif len(own) > 1 and own <= failed | slow:
            factor = statistics.median(best[members] for members in own & slow) / usual
            found[node] = f"takes {factor:.1f}x as long with each of its {len(own)} partners"
    return found


def blamed(run: Run, stack: str, check: str) -> dict[str, str]:
    """Each bad node by name, with what it does."""
    pairs = [pair for pair in run.pairs.get((stack, check), []) if pair.hosts]
    names = {member: host for pair in pairs for member, host in zip(pair.members, pair.hosts or (), strict=True)}
    return {names[node]: text for node, text in sorted(_culprits(run, pairs).items())}


def _odd_nodes(run: Run) -> Iterator[str]:
    for stack, facts in run.facts.items():
        for key, title in _COMPARED.items():
            values = {name: str(node.get(key) or "none") for name, node in facts.nodes.items()}
            if len(counts := Counter(values.values())) > 1:
                usual = counts.most_common(1)[0][0]
                odd = [f"{name} has {value}" for name, value in values.items() if value != usual]
                where = f" in {stack}" * (key in ("nccl_loaded", "plugin"))
                listed = ", ".join(odd[:6]) + ", and more" * (len(odd) > 6)
                yield f"The nodes differ in {title}{where}: {listed}; the others have {usual}."


def _without_fabric(run: Run) -> Iterator[str]:
    lacking: dict[str, list[str]] = defaultdict(list)
    for stack, facts in run.facts.items():
        fabric = facts.observed.get("fabric")
        # What NCCL says it used beats what the probe found.
        used = [name for name in facts.nccl_choices.get("transports", []) if name.startswith("NET/")]
        if not fabric or (SOCKETS not in used if used else fabric["plugin"]):
            continue
        if not fabric["adapters"]:
            lacking["the nodes have no RDMA adapter"].append(stack)
        elif "efa" in fabric["adapters"]:
            lacking["EFA needs the aws-ofi-nccl plugin"].append(stack)
        elif not (fabric["verbs"] and fabric["devices"]):
            lacking["/dev/infiniband is missing" if fabric["verbs"] else "libibverbs is missing"].append(stack)
        elif used:
            lacking["NCCL did not take the adapters"].append(stack)
    for reason, stacks in lacking.items():
        whose = "No stack had a" if len(stacks) == len(run.facts) else f"{', '.join(stacks)} had no"
        yield f"{whose} fabric plugin or usable InfiniBand ({reason}), so traffic between nodes went over sockets."


def caveats(run: Run) -> list[str]:
    across = any(len(facts.nodes) > 1 for facts in run.facts.values())
    return list(dict.fromkeys([*_odd_nodes(run), *_without_fabric(run)])) if across else []
