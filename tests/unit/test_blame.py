"""Blame and the reading of evidence, on synthetic histories."""

import os
import pickle

import pytest

from stackproof.diagnose import nccl_log
from stackproof.diagnose.blame import blame
from stackproof.store import Trial
from stackproof_suites.evidence import recording
from stackproof_suites.harness import probe

IN_TORCH = ["all_reduce (/env/torch/distributed/distributed_c10d.py:1)"]


def rank(number, counts=None, world=4, **changes):
    counts = counts if isinstance(counts, dict) else {"world": counts} if counts else {}
    groups = {
        name: {"members": list(range(world)), "op": "all_reduce", "entered": e, "queued": q, "done": d}
        for name, (e, q, d) in counts.items()
    }
    if "world" in groups:
        groups["world"]["kind"] = "default"
    state = {
        "outcome": "hang",
        "phase": "work",
        "state": "sleeping",
        "exit_code": None,
        "failed_t": None,
        "message": None,
    }
    return {"job": 0, "rank": number, "world": world, "groups": groups, "stack": IN_TORCH, **state} | changes


def told(*ranks):
    found = blame(Trial(stack="s", check="init/x", outcome="hang", ranks=len(ranks), evidence={"ranks": list(ranks)}))
    return list(found.ranks), found.text


@pytest.mark.parametrize("waiting", [(7, 6, 6), (7, 7, 6)], ids=["blocking", "asynchronous"])
@pytest.mark.parametrize("absent", [{"counts": (6, 6, 6)}, {"counts": (7, 6, 6), "stack": ["load (/job/data.py:3)"]}])
def test_the_rank_that_never_entered_is_named(waiting, absent):
    ranks = [rank(0, waiting), rank(1, **absent), rank(2, waiting), rank(3, waiting)]
    assert told(*ranks) == ([1], "ranks 0, 2 and 3 wait in all_reduce #7; rank 1 never entered it")


@pytest.mark.parametrize("counts", [(7, 6, 6), (7, 7, 6)])
def test_equal_counts_name_no_rank(counts):
    ranks, text = told(*(rank(n, counts) for n in range(4)))
    assert ranks == []
    assert text.endswith("suspect the transport")


@pytest.mark.parametrize(
    ("second", "text"),
    [
        (["load (/job/data.py:3)"], "rank 0 waits in a call of torch; rank 1 never entered it"),
        (IN_TORCH, "ranks 0 and 1 are stuck after start-up"),
    ],
)
def test_the_phase_called_work_is_never_given_as_a_place(second, text):
    assert told(rank(0, world=2), rank(1, world=2, stack=second))[1] == text


def test_on_cuda_a_rank_that_is_only_behind_in_finishing_is_not_blamed():
    assert told(rank(0, (7, 7, 7), world=2, phase="teardown"), rank(1, (7, 7, 6), world=2))[0] == []


def test_a_rank_stuck_inside_the_call_holds_up_those_that_queued_it():
    assert told(rank(0, (7, 7, 6), world=2), rank(1, (7, 6, 6), world=2))[0] == [1]


def test_a_cycle_of_waits_names_no_rank():
    ranks, text = told(rank(0, {"a": (1, 0, 0), "b": (0, 0, 0)}, 2), rank(1, {"a": (0, 0, 0), "b": (1, 0, 0)}, 2))
    assert (ranks, text.endswith("they wait for each other")) == ([], True)


def test_a_chain_of_waits_ends_at_the_idle_rank():
    first, second, third = (rank(n, {"a": (n == 0, 0, 0), "b": (n == 1, 0, 0)}, 3) for n in range(3))
    for each in (first, second, third):
        each["groups"]["a"]["members"], each["groups"]["b"]["members"] = [0, 1], [1, 2]
    assert told(first, second, third)[0] == [2]


def test_an_error_on_one_rank_explains_the_hang_of_the_others():
    failed = rank(1, (6, 6, 6), 2, outcome="error", state="gone", failed_t=5.0, message="out of memory")
    assert told(rank(0, (7, 7, 6), 2), failed) == (
        [1],
        "rank 0 waits in all_reduce #7; rank 1 failed first: out of memory",
    )


@pytest.mark.parametrize(
    ("outcome", "message", "noticed_t", "suspects"),
    [
        ("crash", "killed by signal 11", 5.002, [1]),
        ("error", "exit status 3", 5.002, [1]),
        ("crash", "killed by signal 6: what(): Connection reset by peer", 5.002, []),
        ("crash", "killed by signal 11", 60.0, []),
    ],
    ids=["a crash", "an exit", "a victim", "long after"],
)
def test_a_death_that_is_noticed_after_the_errors_that_it_caused(outcome, message, noticed_t, suspects):
    cut_off = {"outcome": "error", "state": "gone", "failed_t": 5.0, "message": "Connection closed by peer"}
    dead = rank(1, (7, 6, 6), 3, outcome=outcome, state="gone", failed_t=noticed_t, message=message)
    dead["died_silently"] = True
    assert told(rank(0, (7, 6, 6), 3, **cut_off), dead, rank(2, (7, 6, 6), 3, **cut_off))[0] == suspects


def test_in_the_rendezvous_the_rank_outside_torch_is_named():
    late = rank(1, world=2, phase="rendezvous", stack=["load (/job/data.py:3)"])
    assert told(rank(0, world=2, phase="rendezvous"), late)[0] == [1]
    assert told(*(rank(n, world=2, phase="rendezvous") for n in range(2)))[0] == []


def test_the_flight_recorder_never_unpickles_globals():
    class Payload:
        def __reduce__(self):
            return (os.getpid, ())

    assert recording.unpickle(pickle.dumps({"entries": [{"state": "scheduled"}]})) == {
        "entries": [{"state": "scheduled"}]
    }
    with pytest.raises(recording.NoDump, match="not plain data"):
        recording.unpickle(pickle.dumps({"entries": [Payload()]}))


def test_nccl_version_codes_of_both_eras():
    assert [probe.version_text(v) for v in (2407, 22105, (2, 27, 3, "x"))] == ["2.4.7", "2.21.5", "2.27.3"]


@pytest.mark.parametrize(
    ("line", "transport"),
    [
        ("Ring 00 : 0[0] -> 1[1] via P2P/direct pointer", "P2P/direct pointer"),
        ("Ring 00 : 0 -> 1 [send] via NET/Socket/0", "NET/Socket"),
        ("Ring 01 : 0[1a000] -> 1[1b000] via direct shared memory", "SHM"),
        ("Channel 00 : 0[0] -> 1[1] via SHM/CE/direct", "SHM"),
        ("Channel 00 : 0[0] -> 1[1] via SHM/direct", "SHM"),
        ("Channel 03/0 : 0[0] -> 1[1] via P2P/CUMEM/read", "P2P/CUMEM"),
        ("Channel 03/1 : 8[0] -> 0[0] [receive] via NET/IB/2(3)/GDRDMA/Shared", "NET/IB/GDRDMA"),
    ],
)
def test_transports_of_every_era_in_synthetic_lines(line, transport):
    assert nccl_log.choices(f"h:1:2 [0] NCCL INFO {line}\n").transports == [transport]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("1024 Bytes -> Algo 1 proto 0 time 9.5", (None, "RING", "LL")),
        ("AllReduce: 1024 Bytes -> Algo 4 proto 2 time 9.5", ("AllReduce", "NVLS", "SIMPLE")),
        (
            "AllGather: 1024 Bytes -> Algo PAT proto LL128 channel{Lo..Hi}={0..3} cgaClusterSize 4",
            ("AllGather", "PAT", "LL128"),
        ),
        ("AllReduce [Symmetric]: 1024 Bytes -> Kernel AllReduce_AGxLL_R nchannels 1", ("AllReduce", "Symmetric", None)),
    ],
)
def test_algorithms_of_every_era_in_synthetic_lines(line, expected):
    (entry,) = nccl_log.choices(f"h:1:2 [0] NCCL INFO {line}\n").algorithms
    assert (entry.collective, entry.algorithm, entry.protocol, entry.bytes) == (*expected, 1024)


def test_the_network_without_a_summary_line():
    assert nccl_log.choices("h:1:2 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB\n").network == "IB"


def test_a_real_nccl_log(shared):
    chosen = nccl_log.choices((shared / "logs/healthy--3.log").read_text())
    assert (chosen.version, chosen.network, chosen.transports) == ("2.26.5", "IB", ["SHM"])


def raised(number, counts, message):
    return rank(number, counts, 2, outcome="error", state="gone", failed_t=5.0 + number, message=message, stack=[])


@pytest.mark.parametrize("counts", [(7, 6, 6), (7, 7, 6)], ids=["in the call", "after queueing it"])
def test_an_error_that_every_rank_raises_is_not_put_down_to_the_transport(counts):
    error = "RuntimeError: Missing key in checkpoint state_dict: model.w."
    assert told(raised(0, counts, error), raised(1, counts, error)) == (
        [],
        f"every rank raised the same error: {error}",
    )
    assert "transport" not in told(raised(0, counts, f"{error} 0"), raised(1, counts, f"{error} 1"))[1]
    assert "transport" not in told(raised(0, counts, error), rank(1, counts, 2))[1]


def test_a_timeout_on_every_rank_in_one_call_still_is():
    error = "RuntimeError: Timed out waiting 3000ms for recv operation to complete"
    assert "suspect the transport" in told(raised(0, (7, 7, 6), error), raised(1, (7, 7, 6), error))[1]


@pytest.mark.parametrize("counts", [(7, 6, 6), (7, 7, 6)], ids=["in the call", "after queueing it"])
@pytest.mark.parametrize("own", [0, 1], ids=["seen first", "seen after its peer's"])
def test_a_ranks_own_error_comes_before_the_lost_connections_of_its_peers(counts, own):
    error = "CheckpointException: ranks\n  load(timeout=60)\nRuntimeError: Missing key in checkpoint state_dict: w."
    reset = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Read error: Connection reset by peer"
    suspects, text = told(*(raised(number, counts, error if number == own else reset) for number in (0, 1)))
    assert (suspects, text) == ([own], f"rank {own} failed first: CheckpointException: ranks")
