"""The cases that every collective goes through."""

import contextlib
import functools
import re
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

from stackproof_suites.api import collectives, patterns
from stackproof_suites.api.collectives import CallArgs, Collective
from stackproof_suites.api.device import Cuda
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Group, Rank

ODD = 1021
GUARD = 64  # elements on either side of a buffer; a multiple of every alignment
GUARD_VALUE = 77
ASYNCHRONOUS = ("async", "async on a side stream")
DELAYED = ("side stream", "async on a side stream")
# A pre-release of 2.6.0 may be from before the fix.
_SPLITS_FOR_SEND = re.compile(r"2\.[345]\.|2\.6\.0(?:a|\.dev)")
Lacking = Dict[Tuple[str, str], Optional[str]]  # torch's words, by type and reduction


class Case(NamedTuple):
    dtype: str = "float32"
    op: str = "SUM"
    elements: int = ODD
    how: str = "aligned"  # or unaligned, subgroup, or one of ASYNCHRONOUS or DELAYED


def _cases(rank: Rank, collective: Collective) -> Iterator[Case]:
    large = rank.params.large_count
    ranks_are_a_power_of_two = rank.size & (rank.size - 1) == 0
    for dtype in patterns.LIMITS:
        for elements in (0, 1, ODD):
            yield Case(dtype, elements=elements)
        yield Case(dtype, how="unaligned")
        if dtype in ("float32", "bfloat16", "int64"):
            yield Case(dtype, elements=large)
        if not collective.reduces:
            continue
        for op in ("MIN", "MAX", "PRODUCT"):
            yield Case(dtype, op)
        if "float" in dtype and ranks_are_a_power_of_two:  # only then is an average exact
            yield Case(dtype, "AVG")
    ways = ["async", "subgroup"]
    if rank.device.kind == "cuda":
        ways += DELAYED
    for how in ways:
        yield Case(how=how)
        yield Case(how=how, elements=large)


def _guarded(rank: Rank, count: int, case: Case) -> Tuple["torch.Tensor", "torch.Tensor"]:
    """Return a buffer, and the larger buffer that surrounds it with guard values."""
    start = GUARD + 1 if case.how == "unaligned" else GUARD
    whole = patterns.fill(rank.empty(start + count + GUARD, case.dtype), [GUARD_VALUE] * patterns.PERIOD)
    return whole[start : start + count], whole


@contextlib.contextmanager
def _input_arrives_late(gpu: Cuda, args: CallArgs, poison: float) -> Iterator[None]:
    staged = args.source.clone()
    args.source.fill_(poison)
    # Neighbours differ, so that a result which is read too early is still waiting for its peer.
    with gpu.busy_side_stream(delays=1 + args.me % 2):
        args.source.copy_(staged)
        yield


def _run_case(rank: Rank, collective: Collective, form: str, case: Case, group: Group) -> None:
    ranks = len(group.members)
    inputs, outputs = collective.chunks(ranks)
    elements = case.elements if case.elements <= ODD else case.elements // max(inputs, outputs)
    source, whole = _guarded(rank, elements * inputs, case)
    target = source
    if not collective.in_place:
        target, whole = _guarded(rank, elements * outputs, case)
    options = dict(group.options, **collectives.reduce_option(collective, case.op))
    if case.how in ASYNCHRONOUS:
        options["async_op"] = True
    root = group.count % ranks  # so that the ranks take turns
    args = CallArgs(source, target, group.members, group.members.index(rank.rank), root, options)
    data = rank.data(group, case.dtype, case.op)
    collectives.load(collective, args, data)
    call = collective.forms[form](args)
    with rank.collective(collective.name, group), contextlib.ExitStack() as stream:
        if case.how in DELAYED and isinstance(rank.device, Cuda):
            stream.enter_context(_input_arrives_late(rank.device, args, data.poison))
        work = call()
        if case.how in ASYNCHRONOUS and work is not None:
            work.wait()
        if case.how in ASYNCHRONOUS + DELAYED:
            # The output is read at once, ordered by the stream alone.
            args = args._replace(target=target.clone())
    reduction = f" with {case.op}" if collective.reduces else ""
    what = f"{form} of {elements} {case.dtype}{reduction}, {case.how}"
    collectives.verify(rank, collective, args, data, what)
    after = whole.numel() - GUARD
    before = after - target.numel()
    rank.expect_pattern(whole[:before], [GUARD_VALUE], what + ", before the buffer", offset=-before)
    rank.expect_pattern(whole[after:], [GUARD_VALUE], what + ", after the buffer", offset=target.numel())


def _known_to_hang(rank: Rank, form: str, group: Group) -> bool:
    """Tell whether this torch hangs on a send in a subgroup.

    It splits the world's communicator for the two ranks of the send, and waits for all the other ranks to join in.
    """
    partial = len(group.members) < rank.size
    eager = bool(rank.device.init_options())
    return form == "send and recv" and partial and eager and bool(_SPLITS_FOR_SEND.match(str(torch.__version__)))


def _why_unsupported(rank: Rank, collective: Collective, form: str, case: Case, known: Lacking) -> Optional[str]:
    """Say if the stack lacks this case's type or reduction. Each is tried once, and kept in `known`."""
    for op, what in (("SUM", case.dtype), (case.op, case.op)):
        if (case.dtype, op) not in known:
            known[case.dtype, op] = collectives.lacks(rank, collective, form, case.dtype, op)
        if known[case.dtype, op]:
            return f"{what} left out: {known[case.dtype, op]}"
    return None


def _parts(form: str, case: Case) -> Iterator[str]:
    """Yield what a case shows that the stack can do."""
    yield form
    if case.op != "SUM":
        yield f"{form} with {case.op}"
    if case.dtype != "float32":
        yield f"{form} of {case.dtype}" + ("" if case.op == "SUM" else f" with {case.op}")
    if case.how == "subgroup":
        yield f"{form} in a subgroup"
    if not case.elements:
        yield f"{form} of an empty tensor"


def _run_form(rank: Rank, collective: Collective, form: str, cases: List[Case], subgroup: Group) -> None:
    known: Lacking = {}
    for case in cases:
        group = subgroup if case.how == "subgroup" else rank.world
        unsupported = _why_unsupported(rank, collective, form, case, known)
        if unsupported:
            rank.note(unsupported)
        elif _known_to_hang(rank, form, group):
            rank.note(f"{form} in a subgroup left out: torch before 2.6.0 hangs there once it is given device_id")
        elif rank.rank in group.members:
            _run_case(rank, collective, form, case, group)
            for part in _parts(form, case):
                rank.shows(part)


@functools.lru_cache(maxsize=None)
def _subgroup(rank: Rank) -> Group:
    """Return the subgroup that successive checks of these cases share, since a communicator takes seconds to make."""
    # Without rank 0 where possible, so that places in the group differ from ranks in the world.
    subgroup = rank.new_group(range(1 if rank.size > 2 else 0, rank.size))
    if rank.rank in subgroup.members:
        # On torch 2.3 and 2.4 the others wait in new_group until the members first use the group.
        rank.all_reduce(subgroup)
    return subgroup


def _next_check_needs_the_subgroup(rank: Rank) -> bool:
    later = rank.plan.checks[rank.plan.checks.index(rank.check) + 1 :]
    return bool(later) and later[0].partition("/")[2] in collectives.COLLECTIVES


def run(collective: Collective, rank: Rank) -> None:
    """Put each of the stack's forms of this collective through every case."""
    forms = collectives.working_forms(rank, collective)
    for form in set(collective.forms) - set(forms):
        rank.note(f"{form} left out: this stack lacks it on {rank.device.backend}")
    subgroup = _subgroup(rank)
    cases = list(_cases(rank, collective))
    no_empty = collectives.lacks(rank, collectives.COLLECTIVES["all_reduce"], "all_reduce", "float32", count=0)
    if no_empty:
        rank.note(f"empty tensors left out: {no_empty}")
        cases = [case for case in cases if case.elements]
    for form in forms:
        _run_form(rank, collective, form, cases, subgroup)
    rank.largest(0)  # no rank drops the subgroup while another still uses it
    rank.device.release()
    # torch names some groups by how many groups a rank is in, so no other check may find this one alive.
    if not _next_check_needs_the_subgroup(rank):
        rank.drop_group(subgroup)
        _subgroup.cache_clear()
