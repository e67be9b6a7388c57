"""Each collective once: its buffers, its calls, its right answer and its bus factor."""

import functools
import re
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from stackproof_suites.api import patterns
from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.protocol import Json

Call = Callable[[], Any]
Sources = List[Tuple[int, int]]

REFUSALS = (RuntimeError, AttributeError, TypeError, ValueError)
# How torch words "this backend cannot do that", as opposed to "it went wrong".
_LACKING = re.compile(
    r"not (?:currently |yet )?support|unsupported|not implemented|invalid scalar type|cannot use reduceop"
    r"|no support for|only works with|unhandled reduceop|has no attribute|opts.elements > 0",
    re.IGNORECASE,
)


class CallArgs(NamedTuple):
    """Everything that one call needs."""

    source: "torch.Tensor"
    target: "torch.Tensor"  # the source itself for a collective that works in place
    members: List[int]
    me: int  # position among the members
    root: int  # likewise
    options: Json  # group, and op and async_op where they apply

    def parts(self, tensor: "torch.Tensor") -> List["torch.Tensor"]:
        size = tensor.numel() // len(self.members)
        return [tensor[i * size : (i + 1) * size] for i in range(len(self.members))]


class Collective(NamedTuple):
    name: str
    forms: Dict[str, Callable[[CallArgs], Call]]  # by torch's name for it, the most direct first
    sources: Callable[[int, int, int, int], Sources]  # (ranks, me, root, output chunk) -> (rank, input chunk)s
    bus_factor: Callable[[int], float]
    split_input: bool = False  # one chunk per rank
    split_output: bool = False
    in_place: bool = False
    reduces: bool = False

    def chunks(self, ranks: int) -> Tuple[int, int]:
        """Return the number of chunks in the input and in the output."""
        return (ranks if self.split_input else 1, ranks if self.split_output else 1)


def _flat(*names: str) -> Callable[[CallArgs], Call]:
    """Return the form that takes one output and one input tensor, under whichever name this torch has."""

    def bind(args: CallArgs) -> Call:
        name = next((name for name in names if hasattr(dist, name)), names[0])
        return functools.partial(getattr(dist, name), args.target, args.source, **args.options)

    return bind


def _neighbours(args: CallArgs) -> Tuple[int, int, Json]:
    """Return the next and the previous rank in the ring, and the options for a send or a receive."""
    after = args.members[(args.me + 1) % len(args.members)]
    before = args.members[args.me - 1]
    options = {key: value for key, value in args.options.items() if key == "group"}
    return after, before, options


def _ring_batched(args: CallArgs) -> Call:
    after, before, options = _neighbours(args)
    ops = [
        dist.P2POp(dist.isend, args.source, after, **options),
        dist.P2POp(dist.irecv, args.target, before, **options),
    ]

    def exchange() -> None:
        for work in dist.batch_isend_irecv(ops):
            work.wait()

    return exchange


def _ring_blocking(args: CallArgs) -> Call:
    after, before, options = _neighbours(args)
    send = functools.partial(dist.send, args.source, after, **options)
    receive = functools.partial(dist.recv, args.target, before, **options)
    steps: Sequence[Call] = (receive, send) if args.me % 2 else (send, receive)

    def exchange() -> None:
        for step in steps:
            step()

    return exchange


def _gather(args: CallArgs) -> Call:
    parts = args.parts(args.target) if args.me == args.root else []
    return functools.partial(dist.gather, args.source, parts, args.members[args.root], **args.options)


def _scatter(args: CallArgs) -> Call:
    parts = args.parts(args.source) if args.me == args.root else []
    return functools.partial(dist.scatter, args.target, parts, args.members[args.root], **args.options)


def _share(ranks: int) -> float:
    return (ranks - 1) / ranks


_ALL = [
    Collective(
        "all_reduce",
        {"all_reduce": lambda args: functools.partial(dist.all_reduce, args.source, **args.options)},
        lambda n, me, root, chunk: [(r, 0) for r in range(n)],
        lambda n: 2 * _share(n),
        in_place=True,
        reduces=True,
    ),
    Collective(
        "all_gather",
        {
            "all_gather_into_tensor": _flat("all_gather_single", "all_gather_into_tensor", "_all_gather_base"),
            "all_gather": lambda args: functools.partial(
                dist.all_gather, args.parts(args.target), args.source, **args.options
            ),
        },
        lambda n, me, root, chunk: [(chunk, 0)],
        _share,
        split_output=True,
    ),
    Collective(
        "reduce_scatter",
        {
            "reduce_scatter_tensor": _flat("reduce_scatter_single", "reduce_scatter_tensor", "_reduce_scatter_base"),
            "reduce_scatter": lambda args: functools.partial(
                dist.reduce_scatter, args.target, args.parts(args.source), **args.options
            ),
        },
        lambda n, me, root, chunk: [(r, me) for r in range(n)],
        _share,
        split_input=True,
        reduces=True,
    ),
    Collective(
        "broadcast",
        {
            "broadcast": lambda args: functools.partial(
                dist.broadcast, args.source, args.members[args.root], **args.options
            )
        },
        lambda n, me, root, chunk: [(root, 0)],
        lambda n: 1.0,
        in_place=True,
    ),
    Collective(
        "all_to_all",
        {
            "all_to_all_single": _flat("all_to_all_single"),
            "all_to_all": lambda args: functools.partial(
                dist.all_to_all, args.parts(args.target), args.parts(args.source), **args.options
            ),
        },
        lambda n, me, root, chunk: [(chunk, me)],
        _share,
        split_input=True,
        split_output=True,
    ),
    Collective(
        "sendrecv",
        {"batch_isend_irecv": _ring_batched, "send and recv": _ring_blocking},
        lambda n, me, root, chunk: [((me - 1) % n, 0)],
        lambda n: 1.0,
    ),
    Collective(
        "reduce",
        {"reduce": lambda args: functools.partial(dist.reduce, args.source, args.members[args.root], **args.options)},
        lambda n, me, root, chunk: [(r, 0) for r in range(n)] if me == root else [],
        lambda n: 1.0,
        in_place=True,
        reduces=True,
    ),
    Collective(
        "gather",
        {"gather": _gather},
        lambda n, me, root, chunk: [(chunk, 0)] if me == root else [],
        _share,
        split_output=True,
    ),
    Collective("scatter", {"scatter": _scatter}, lambda n, me, root, chunk: [(root, me)], _share, split_input=True),
]
COLLECTIVES = {collective.name: collective for collective in _ALL}


def load(collective: Collective, args: CallArgs, data: patterns.Data) -> None:
    """Fill the input, and poison whatever the call must overwrite."""
    if collective.in_place and not collective.reduces and args.me != args.root:
        patterns.fill(args.target, [data.poison] * patterns.PERIOD)
        return
    parts = args.parts(args.source) if collective.split_input else [args.source]
    for chunk, part in enumerate(parts):
        patterns.fill(part, data.row(args.me, chunk))
    if not collective.in_place:
        patterns.fill(args.target, [data.poison] * patterns.PERIOD)


def verify(rank: Rank, collective: Collective, args: CallArgs, data: patterns.Data, what: str) -> None:
    parts = args.parts(args.target) if collective.split_output else [args.target]
    for chunk, part in enumerate(parts):
        sources = collective.sources(len(args.members), args.me, args.root, chunk)
        if sources:
            rank.expect_pattern(part, data.combined(sources), what, offset=chunk * part.numel())


def reduce_option(collective: Collective, op: str) -> Json:
    return {"op": getattr(dist.ReduceOp, op)} if collective.reduces and op != "SUM" else {}


def is_refusal(error: Exception) -> bool:
    """Tell whether torch says that the call cannot be made at all."""
    text = str(error)
    return bool(_LACKING.search(text)) and "NCCL error" not in text and "CUDA error" not in text


def lacks(rank: Rank, collective: Collective, form: str, dtype: str, op: str = "SUM", count: int = 16) -> Optional[str]:
    """Try a tiny call, and return torch's words if it cannot be made at all. Any other failure is raised."""
    inputs, outputs = collective.chunks(rank.size)
    with rank.collective(collective.name):
        try:
            source = patterns.fill(rank.empty(count * inputs, dtype), [1])
            target = source if collective.in_place else rank.empty(count * outputs, dtype)
            args = CallArgs(source, target, rank.world.members, rank.rank, 0, reduce_option(collective, op))
            collective.forms[form](args)()
        except REFUSALS as error:
            if not is_refusal(error):
                raise
            return str(error).splitlines()[0][:200]
    return None


def working_forms(rank: Rank, collective: Collective) -> List[str]:
    reasons = {form: lacks(rank, collective, form, "float32") for form in collective.forms}
    forms = [form for form, reason in reasons.items() if not reason]
    if not forms:
        raise Missing(f"no {collective.name} on {rank.device.backend} here: {list(reasons.values())[-1]}")
    return forms
