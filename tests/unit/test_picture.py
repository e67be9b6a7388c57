"""The rules for a stuck job, on synthetic recorders, stacks, RAS reports and watchdog lines."""

import io

import pytest

from stackproof.diagnose import failure, written
from stackproof.diagnose.blame import blame
from stackproof.diagnose.logs import Reader
from stackproof.store import Trial
from stackproof_suites.evidence import recording
from stackproof_suites.protocol import Evidence, Outcome, Phase, ProcessState, RankSnapshot, SourceLine

MISMATCH = "collective-mismatch"
STRAGGLER = "straggler-timeout"
IN_CUDA = ["cudaStreamSynchronize (libcudart.so.12)"]
STEP = ("all_reduce", 10, 8)  # a call, its line in train.py, and its size


def dump(calls, done, world=3):
    """The recorder of a rank that has queued these calls, under a frame of a framework."""
    entries = [
        {
            "collective_seq_id": number,
            "process_group": ("0", "default_pg"),
            "profiling_name": f"nccl:{op}",
            "input_sizes": [[size]],
            "input_dtypes": ["Float"],
            "state": "completed" if number <= done else "scheduled",
            "frames": [
                {"name": "gather", "filename": "/env/site-packages/accelerate/operations.py", "line": 1},
                {"name": "main", "filename": "/job/train.py", "line": line},
            ],
        }
        for number, (op, line, size) in enumerate(calls, 1)
    ]
    return recording.of_dumps([{"entries": entries, "pg_config": {"0": {"ranks": str(list(range(world)))}}}])


def rank(number, line, calls=None, done=0, world=3, inside=None, **changes):
    stack = [f"main (/job/train.py:{line})"]
    if inside:
        stack.insert(0, inside)
    taken = RankSnapshot(number, world, Outcome.HANG, Phase.WORK, ProcessState.SLEEPING, stack=stack, joined=True)
    if calls:
        recorded = dump(calls, done, world)
        taken = taken._replace(recorded=recorded.groups, flight_recorder=recorded.entries)
    return taken._replace(in_user_job=True, pid=100 + number, **changes)


def judged(*ranks, **evidence):
    trial = Trial(stack="s", check="watch/command", outcome="hang", ranks=len(ranks))
    trial.evidence = Evidence(ranks=list(ranks), **evidence)
    told = blame(trial)
    return failure.of_blame(told).id, list(told.ranks), told.text


def test_the_calls_of_a_destroyed_group_are_not_those_of_the_next_with_its_name():
    def entry(group, retired):
        common = {"collective_seq_id": 1, "process_group": ("0", ""), "profiling_name": "gloo:all_reduce"}
        return common | {"pg_id": group, "retired": retired}

    (progress,) = recording.of_dumps([{"entries": [entry(0, False), entry(1, True)]}]).groups.values()
    assert (progress.entered, progress.done) == (1, 1)


def test_the_rank_that_departs_from_the_rest_is_named_with_its_own_line():
    others = [rank(n, 20, [STEP, ("all_reduce_barrier", 20, 1)], 1) for n in (1, 2)]
    source = [SourceLine("/job/train.py:13", "gather(loss)")]
    assert judged(rank(0, 13, [STEP, ("all_gather", 13, 1)], 1), *others, source=source) == (
        MISMATCH,
        [0],
        "rank 0 called all_gather at train.py:13 while ranks 1 and 2 called barrier at train.py:20; "
        "train.py:13 reads `gather(loss)`",
    )


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize("call", [("broadcast", 13, 8), ("all_reduce", 10, 4)], ids=["a new line", "a new size"])
def test_of_two_ranks_it_is_the_one_that_does_something_new(odd, call):
    ranks = [rank(n, 11, [STEP, STEP, call if n == odd else STEP], 2, world=2) for n in (0, 1)]
    assert judged(*ranks)[:2] == (MISMATCH, [odd])


def test_an_extra_call_that_was_paired_with_another_is_found_after_the_counts_drifted():
    end = ("all_reduce_barrier", 20, 1)
    drifted = rank(1, 10, [STEP, ("all_reduce", 13, 8), STEP], 2, world=2)
    cause, suspects, text = judged(rank(0, 20, [STEP, STEP, end], 2, world=2), drifted)
    assert (cause, suspects) == (MISMATCH, [1])
    assert text.startswith("rank 1 alone called all_reduce at train.py:13")


def test_a_rank_that_is_behind_is_a_straggler_unless_it_has_left_the_loop():
    waiting = [rank(n, 11, [STEP] * 3, 2) for n in (0, 2)]
    source = [SourceLine("/job/train.py:11", "", 12), SourceLine("/job/train.py:30", "")]
    assert judged(*waiting, rank(1, 9, [STEP] * 2, 2), source=source)[:2] == (STRAGGLER, [1])
    assert judged(*waiting, rank(1, 30, [STEP] * 2, 2), source=source)[:2] == (MISMATCH, [1])


def test_the_transport_is_suspected_only_when_every_rank_is_seen():
    ranks = [rank(n, 11, [STEP] * 3, 2) for n in range(3)]
    assert judged(*ranks)[2].endswith("suspect the transport")
    _, suspects, text = judged(*ranks[:2])
    assert (suspects, "transport" in text) == ([], False)
    assert "rank 2 is elsewhere and unseen" in text


def test_stacks_alone_tell_a_wait_for_the_gpu_from_the_users_work():
    waiting = [rank(n, 11, native=IN_CUDA) for n in (0, 2)]
    assert judged(*waiting, rank(1, 9, native=["nanosleep (libc.so.6)"])) == (
        STRAGGLER,
        [1],
        "rank 1 is at train.py:9 while ranks 0 and 2 wait for the GPU at train.py:11; rank 1 is in no collective",
    )
    assert "transport" not in judged(*waiting, rank(1, 11, native=IN_CUDA))[2]


@pytest.mark.parametrize("odd", [0, 1])
def test_by_stacks_alone_ddps_backward_is_the_regular_call(odd):
    barrier = rank(odd, 9, world=2, inside="barrier (/env/torch/distributed/distributed_c10d.py:1)")
    backward = rank(1 - odd, 15, world=2, inside="backward (/env/torch/autograd/graph.py:1)")
    assert judged(barrier, backward)[:2] == (MISMATCH, [odd])


def test_ras_names_the_rank_that_has_launched_less():
    report = (
        "#0-0 (27a079b828ff1a75) MISMATCH\n"
        "  Communicator ranks have different AllReduce operation counts\n"
        "  2 ranks have launched up to operation 9\n"
        "  Rank 1 has launched up to operation 8 -- GPU 1 managed by process 101 on node 10.0.0.1\n"
    )
    assert judged(*(rank(n, 11) for n in range(3)), ras=report)[:2] == (STRAGGLER, [1])


def explained(log="", dumps=None):
    reader = Reader()
    reader.read(io.BytesIO(log.encode()), "job.log")
    told, causes = written.explain(reader, dumps or {})
    return [(cause.id, cause.definite) for cause in causes[:1]], list(told.ranks)


@pytest.mark.parametrize(
    "line",
    [
        "[PG 0 Rank {rank}] Timeout at NCCL work: 4, last enqueued NCCL work: {n}, last completed NCCL work: 3.",
        "[PG 0 (default_pg) Rank {rank}] Exception: last enqueued NCCL work: {n}, last completed NCCL work: 3.",
        "[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Last enqueued NCCL work: {n}, last completed NCCL work: 3.",
        "[PG ID 0 PG GUID 0(default_pg) Rank {rank}]  PG status: last enqueued work: {n}, last completed work: 3",
    ],
)
def test_the_watchdogs_counts_name_the_rank_that_is_behind(line):
    log = "\n".join(line.format(rank=rank, n=3 if rank == 1 else 4) for rank in range(3))
    assert explained(log) == ([(STRAGGLER, False)], [1])


@pytest.mark.parametrize(("out", "wanted"), [(3, [MISMATCH]), (1, [])], ids=["gathers", "maybe messages"])
def test_the_sizes_of_a_coalesced_call_count_only_where_it_is_a_collective(out, wanted):
    line = "[Rank {}] WorkNCCL(SeqNum=6, OpType=COALESCED, NumelIn={}, NumelOut={}, Timeout(ms)=1) ran for 2 ms"
    log = "\n".join(line.format(rank, size, size * out) for rank, size in enumerate([8, 4, 8]))
    assert [cause for cause, _ in explained(log)[0]] == wanted


def test_dumps_are_proof_of_a_mismatch():
    dumps = {n: dump([STEP, ("broadcast", 13, 8) if n == 2 else STEP], 1).groups for n in range(3)}
    assert explained(dumps=dumps) == ([(MISMATCH, True)], [2])


def test_a_subgroups_size_is_not_the_worlds():
    log = (
        "RuntimeError: Timed out initializing process group in store based barrier on rank: 5, "
        "for key: store_based_barrier_key:{} (world_size=4, worker_count=3, timeout=0:30:00)"
    )
    assert explained(log.format(1))[0] == [("rank-config-invalid", True)]
    assert explained(log.format(7))[0][0][0] == "new-group-mismatch"
