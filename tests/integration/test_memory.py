"""The memory checks on real processes. The rules that judge their readings are in tests/unit/test_memory.py."""

from support.harness import doubled

ONCE = ("--trials", 1)


def worse(result, stack):
    rows = [row for row in result.json["memory"] if (row["stack"], row["change"]) == (stack, "worse")]
    return {(row["what"], row["resource"]): row["amount"] for row in rows}


def test_leaks_are_found_and_a_cache_is_not_taken_for_one(cli, quickest):
    stacks = [
        f"{quickest},name=healthy",
        doubled("memory.leak+memory.leaky_init", "leaks", quickest) + ",env.LEAK_BYTES=65536",
        doubled("memory.leak", "caches", quickest) + ",env.LEAK_BYTES=65536,env.LEAK_UNTIL=700",
        doubled("memory.leak_in_chunks", "pools", quickest),
    ]
    result = cli.matrix(*stacks, *ONCE, only=["memory/leak"])
    assert result.verdicts == {"healthy": "pass", "leaks": "regresses", "caches": "pass", "pools": "regresses"}
    found = worse(result, "leaks")
    assert 60_000 < found["all_reduce", "host memory"] < 70_000
    assert (found["init and destroy", "descriptors"], found["init and destroy", "threads"]) == (1, 1)
    assert {what for what, _ in found} == {"all_reduce", "all_reduce on one rank", "init and destroy"}
    assert "host memory leaked per all_reduce" in result.page


def test_larger_communicators_and_graphs_and_a_stray_context_on_pretend_gpus(pretend):
    gpus = pretend(2)
    planted = (
        gpus.planted("memory.costly_graphs+memory.stray_context")
        + ",env.PRETEND_COMM_MIB=1024,env.PRETEND_PEER_MIB=200"
    )
    result = gpus.matrix(gpus.named("old"), planted, *ONCE, only=["memory/footprint", "memory/stray-context"])
    assert result.verdicts == {"old": "pass", "planted": "regresses"}
    mib = {"a communicator": 1024, "a split group": 1024, "send and receive": 200, "4 captured graphs": 256}
    mib["all steps together"] = 512 + sum(mib.values())  # with the context
    assert worse(result, "planted") == {(what, "GPU memory"): size << 20 for what, size in mib.items()}
    assert 'href="#memory"' in result.page
    message = result.check("memory/stray-context", "planted")["message"]
    assert "rank 1 has GPU 1, but holds memory on GPU 0 since a barrier" in message


def test_gpu_tensors_that_one_form_of_a_collective_keeps_are_read_on_pretend_gpus(pretend):
    gpus = pretend(2)
    result = gpus.matrix(gpus.planted("memory.keeps_inputs"), *ONCE, only=["memory/leak"])
    rows = [row for row in result.json["memory"] if (row["resource"], row["per"]) == ("GPU tensor memory", "call")]
    assert {row["what"]: row["amount"] for row in rows if row["amount"]} == {"all_to_all": 2048}
