"""Readings between equal stretches of work, after a warm-up in which caches fill."""

import gc
import os
from typing import List

from stackproof_suites.api import collectives
from stackproof_suites.api.collectives import COLLECTIVES, CallArgs, Collective
from stackproof_suites.api.rank import Group, Missing, Rank
from stackproof_suites.checks.memory import meter
from stackproof_suites.protocol import Per, Resource

REPEATED = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "sendrecv")
ELEMENTS = 256
CALLS_PER_BATCH = 50  # a batch is a sign of progress
BATCHES = 4  # between two readings
READINGS = 5
# A pool or an arena grows in chunks, so not in every stretch. After this much growth, longer stretches are read.
CHUNK_BYTES = 2 << 20
LONGER = 6
WARM_UP_STARTS = 1
STARTS = WARM_UP_STARTS + 4


def _call(rank: Rank, collective: Collective, form: str, group: Group) -> None:
    """Call a collective on new tensors, as in training, so that a stack which keeps them shows it."""
    inputs, outputs = collective.chunks(len(group.members))
    source = rank.empty(ELEMENTS * inputs).zero_()
    target = source if collective.in_place else rank.empty(ELEMENTS * outputs)
    args = CallArgs(source, target, group.members, group.members.index(rank.rank), 0, group.options)
    collective.forms[form](args)()


def _batch(rank: Rank, collective: Collective, form: str, group: Group) -> None:
    with rank.collective(collective.name, group, calls=CALLS_PER_BATCH):
        for _ in range(CALLS_PER_BATCH):
            _call(rank, collective, form, group)


def _grows_in_chunks(readings: List[meter.Reading]) -> bool:
    for resource in readings[-1]:
        rises = [after[resource] - before[resource] for before, after in zip(readings, readings[1:])]
        growth = sum(rises)
        if growth >= CHUNK_BYTES and min(rises) < growth / len(rises) / 2:
            return True
    return False


def _repeat(rank: Rank, what: str, collective: Collective, form: str, group: Group) -> None:
    """Record readings between stretches of one collective. The stretch before the first reading is the warm-up."""

    def take_readings(batches: int) -> List[meter.Reading]:
        series = []
        for _ in range(READINGS):
            for _ in range(batches):
                _batch(rank, collective, form, group)
            series.append(meter.read(rank))
        return series

    batches = BATCHES
    readings = take_readings(batches)
    in_chunks = _grows_in_chunks(readings)
    if group is rank.world:  # all ranks must repeat, or none
        in_chunks = bool(rank.largest(in_chunks))
    if in_chunks:
        batches *= LONGER
        readings = take_readings(batches)
    meter.record(rank, what, Per.CALL, readings, list(Resource), repeats=batches * CALLS_PER_BATCH)


def _repeat_collectives(rank: Rank) -> None:
    for name in REPEATED:
        try:
            forms = collectives.working_forms(rank, COLLECTIVES[name])
        except Missing as error:
            rank.note(f"{name} left out: {error}")
            continue
        for form in forms:  # each has its own code in torch, and the one that grows most stands for them all
            _repeat(rank, name, COLLECTIVES[name], form, rank.world)
    # NCCL has a path of its own for one rank, which a mesh with a dimension of 1 takes at every step.
    alone = rank.new_group([0])
    if rank.rank == 0:
        _repeat(rank, "all_reduce on one rank", COLLECTIVES["all_reduce"], "all_reduce", alone)
    rank.all_reduce()


def run(rank: Rank) -> None:
    # The flight recorder grows until it is full, which must be within the warm-up.
    os.environ.update(TORCH_NCCL_TRACE_BUFFER_SIZE="100", TORCH_FR_BUFFER_SIZE="100")
    freeze = getattr(gc, "freeze", None)  # or each reading would search all of torch's modules for garbage
    if freeze:
        freeze()
    readings = []
    for port in range(STARTS):
        rank.start(rank.tcp(port), master_first=True)
        if port == 0:
            _repeat_collectives(rank)
        rank.leave()
        readings.append(meter.read_together(rank, port))
    meter.record(rank, "init and destroy", Per.START, readings[WARM_UP_STARTS:], list(Resource), repeats=1)
