"""What goes wrong only between two hosts."""

import os

from stackproof_suites.api.rank import Rank, Unsupported
from stackproof_suites.api.registry import check, each, feature
from stackproof_suites.checks.init.programs import start_and_leave
from stackproof_suites.system import network
from stackproof_suites.system.network import TEST_LINK

two_nodes = feature("across_nodes", "needs two nodes")


@check(
    "hazard/wrong-interface",
    "A node that offers the address of its Docker bridge",
    needs=each(two_nodes, feature("bridge", "the nodes have no bridge of their own, such as docker0")),
)
def wrong_interface(rank: Rank) -> None:
    bridge = network.local_bridge()
    if not bridge:
        raise Unsupported("a node has no bridge of its own")
    os.environ[rank.device.interface_variable] = bridge
    start_and_leave(rank)


@check("hazard/loopback-advertised", "A host name that resolves to 127.0.0.1 on its own host", needs=two_nodes)
def loopback_advertised(rank: Rank) -> None:
    os.environ[rank.device.interface_variable] = "lo"
    start_and_leave(rank)


@check(
    "hazard/hostname-unresolvable",
    "A MASTER_ADDR that only its own node can look up",
    needs=two_nodes,
    fails_lookups=True,
)
def hostname_unresolvable(rank: Rank) -> None:
    # .invalid is reserved, so no resolver has an answer for it.
    rank.start(f"tcp://stackproof.invalid:{rank.ports[0]}" if rank.slot.node else None)
    rank.leave()


def _restore_link() -> None:
    network.set_link(TEST_LINK, up=True)


@check(
    "hazard/link-cut",
    "A cable or a switch port that fails in the middle of a job",
    needs=each(two_nodes, feature("test_link", "it runs only on stackproof's own test network")),
    undo=_restore_link,
)
def link_cut(rank: Rank) -> None:
    os.environ[rank.device.interface_variable] = TEST_LINK
    rank.start()
    rank.signal(f"formed-{rank.rank}")
    if rank.rank == rank.size - 1:
        rank.wait_for(*(f"formed-{other}" for other in range(rank.size)))
        network.set_link(TEST_LINK, up=False)
        rank.signal("cut")
    rank.wait_for("cut")
    rank.all_reduce()
    rank.leave()
