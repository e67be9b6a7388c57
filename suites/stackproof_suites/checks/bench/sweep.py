"""One collective over a range of sizes, laid out as nccl-tests does it."""

import functools
import math
from typing import List, Optional, Sequence

from stackproof_suites.api import collectives, patterns
from stackproof_suites.api.collectives import Call, CallArgs, Collective
from stackproof_suites.api.device import Cuda
from stackproof_suites.api.lazy import dist
from stackproof_suites.api.rank import Rank, Unsupported
from stackproof_suites.checks.bench import timing
from stackproof_suites.protocol import BandwidthProbeLimit, Sample, Sweep

CALLS_PER_BATCH = 20
MOST_BATCHES = 10
SLOWEST_BYTE_S = 1e-8  # a small message's time per byte says nothing of a large one's
WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2}
# The powers of two between which the type has normal, finite values.
EXPONENTS = {"float32": (-120, 120), "float16": (-14, 15), "bfloat16": (-120, 120)}


def chunk_count(collective: Collective, size: int, width: int, ranks: int) -> int:
    """Return the elements per chunk. Chunks are cut to a multiple of 16 bytes, as in nccl-tests."""
    if not (collective.split_input or collective.split_output):
        return size // width
    return size // ranks // 16 * 16 // width


def room_bytes(rank: Rank) -> int:
    """Return the largest message that fits on every rank: two buffers, and a third for the backend."""
    rank.device.release()
    sharers = sum((slot.node, slot.gpu) == (rank.slot.node, rank.slot.gpu) for slot in rank.plan.slots)
    free = rank.device.free_bytes() * 0.9 / sharers
    return int(rank.smallest(free) / 3)


class Buffers:
    """One collective's buffers for a whole sweep, and the timing of each size in them."""

    def __init__(self, rank: Rank, collective: Collective, form: str, dtype: str, largest: int) -> None:
        self.rank = rank
        self.collective = collective
        self.form = form
        self.dtype = dtype
        self.inputs, self.outputs = collective.chunks(rank.size)
        self.largest = largest
        self.source = rank.empty(largest * self.inputs, dtype)
        self.target = self.source if collective.in_place else rank.empty(largest * self.outputs, dtype)
        self._line_up = functools.partial(dist.all_reduce, patterns.fill(rank.empty(1, "uint8"), [0]))
        self.byte_s = 0.0  # learnt from the size before, so that a long call is not taken for a hang

    def _args(self, count: int, slot: int) -> CallArgs:
        source = self.source[slot * count * self.inputs : (slot + 1) * count * self.inputs]
        target = self.target[slot * count * self.outputs : (slot + 1) * count * self.outputs]
        return CallArgs(source, target, self.rank.world.members, self.rank.rank, 0, {})

    def _size(self, count: int) -> int:
        """Return the bytes of a message whose chunks have this many elements."""
        return count * max(self.inputs, self.outputs) * WIDTHS[self.dtype]

    def _most_calls(self, slots: int) -> int:
        """Return the most calls in a batch. A sum in place grows with every call, and must stay finite."""
        if not (self.collective.in_place and self.collective.reduces):
            return CALLS_PER_BATCH
        low, high = EXPONENTS[self.dtype]
        return min(CALLS_PER_BATCH, slots * int((high - low) / math.log2(self.rank.size)))

    def _batch(self, count: int, calls: Sequence[Call], mode: str, per_call: int, expect_s: float) -> List[float]:
        """Refill, line the ranks up, and time one batch. Return the microseconds per call."""
        rank, total = self.rank, len(calls) * per_call
        used = min(self.largest // count, total) * count * self.inputs
        patterns.fill(self.source[:used], [2.0 ** EXPONENTS[self.dtype][0]] * patterns.PERIOD)
        with rank.collective(self.collective.name, calls=total + 1, expect_s=expect_s * total) as queued:
            # Ranks leave a collective together, so nothing but the clock may follow this one.
            self._line_up()
            rank.device.synchronize()
            if mode == "blocking":
                seconds = timing.blocking(calls, rank.device.synchronize)
            else:
                seconds = [timing.pipelined(calls, queued, rank.device.synchronize) / total]
        value = self.target[:1].double().item()
        if not 0 < value < math.inf:
            rank.wrong(f"timed {self.collective.name}", patterns.Mismatch(0, "finite and positive", repr(value)))
        return [round(call_s * 1e6, 3) for call_s in seconds]

    def _verified_call(self, args: CallArgs, call: Call, what: str, expect_s: float) -> None:
        data = self.rank.data(dtype=self.dtype)
        collectives.load(self.collective, args, data)
        with self.rank.collective(self.collective.name, expect_s=expect_s):
            call()
        collectives.verify(self.rank, self.collective, args, data, what)

    def measure(self, count: int, modes: Sequence[str], seconds: float) -> None:
        """Verify one size, and then time it in each mode for about this long."""
        slots = self.largest // count
        size = self._size(count)
        what = f"{self.form} of {size} bytes of {self.dtype}"
        slot_args = [self._args(count, slot) for slot in range(min(slots, CALLS_PER_BATCH))]
        slot_calls = [self.collective.forms[self.form](args) for args in slot_args]
        guess_s = min(self.byte_s, SLOWEST_BYTE_S) * size
        self._verified_call(slot_args[0], slot_calls[0], what, guess_s)

        warm_us = self._batch(count, [slot_calls[0], slot_calls[-1]], "blocking", 1, guess_s)
        call_s = self.rank.largest(min(warm_us)) / 1e6
        self.byte_s = call_s / size
        if not modes:  # the bandwidth probe, from which the host learns the bandwidth
            self._emit(size, "blocking", 1, warm_us)

        affordable = max(int(seconds / call_s), 2)
        per_batch = min(affordable, self._most_calls(slots))
        batches = min(affordable // per_batch, MOST_BATCHES)
        calls = [slot_calls[place % len(slot_calls)] for place in range(per_batch)]
        device = self.rank.device
        for mode in modes:
            if mode == "graph" and isinstance(device, Cuda):
                first_graph = device.captured(slot_calls[0])
                batch_graph = device.captured(lambda: [call() for call in calls])
                with first_graph as one_call, batch_graph as all_calls:
                    self._verified_call(slot_args[0], one_call, what + " in a graph", call_s)
                    self._batch(count, [all_calls], mode, per_batch, call_s)  # the first replay uploads the graph
                    timed = [self._batch(count, [all_calls], mode, per_batch, call_s) for _ in range(batches)]
            else:
                timed = [self._batch(count, calls, mode, 1, call_s) for _ in range(batches)]
            self._emit(size, mode, per_batch, [time_us for batch in timed for time_us in batch])

    def _emit(self, size: int, mode: str, per_batch: int, times_us: List[float]) -> None:
        factor = self.collective.bus_factor(self.rank.size)
        self.rank.sample(Sample(size, self.dtype, mode, self.form, factor, times_us, per_batch))

    def too_slow(self, count: int, limit: BandwidthProbeLimit) -> bool:
        """Tell whether a bandwidth probe should end before this size.

        All ranks answer alike, as they agreed on the last time.
        """
        size = self._size(count)
        return size > limit.from_bytes and size * self.byte_s > limit.call_s


def _fitting(rank: Rank, request: Sweep) -> List[int]:
    room = room_bytes(rank)
    too_large = [size for size in request.sizes if size > room]
    if too_large:
        rank.note(f"{request.dtype} sizes from {min(too_large)} bytes up do not fit in free memory")
    return [size for size in request.sizes if size <= room]


def _runnable(rank: Rank, collective: Collective, form: str, request: Sweep) -> Optional[Sweep]:
    """Return the request without the modes that cannot run here, or None if nothing of it can."""
    lacking = collectives.lacks(rank, collective, form, request.dtype)
    if lacking:
        rank.note(f"{request.dtype} left out: {lacking}")
        return None
    no_graphs = rank.device.why_no_graphs()
    if "graph" not in request.modes or not no_graphs:
        return request
    rank.note(no_graphs)
    modes = [mode for mode in request.modes if mode != "graph"]
    return request._replace(modes=modes) if modes else None


def _chunk_counts(rank: Rank, collective: Collective, request: Sweep) -> List[int]:
    """Return the elements per chunk for each size that fits in memory, the smallest first."""
    width = WIDTHS[request.dtype]
    counts = {chunk_count(collective, size, width, rank.size) for size in _fitting(rank, request)}
    return sorted(counts - {0})


def _sweep(rank: Rank, collective: Collective, form: str, request: Sweep, counts: List[int]) -> None:
    buffers = Buffers(rank, collective, form, request.dtype, max(counts))
    for count in counts:
        if rank.params.probe_limit and buffers.too_slow(count, rank.params.probe_limit):
            break
        buffers.measure(count, request.modes, rank.params.seconds_per_size)


def run(collective: Collective, rank: Rank) -> None:
    form = collectives.working_forms(rank, collective)[0]
    measured = False
    for wanted in rank.params.sweeps[rank.check]:
        request = _runnable(rank, collective, form, wanted)
        if request is None:
            continue
        counts = _chunk_counts(rank, collective, request)
        if counts:
            _sweep(rank, collective, form, request, counts)
            measured = True
    rank.device.release()
    if not measured:
        raise Unsupported("none of the chosen sizes, types and modes can run here")
