"""A container's network, and the advice after a failed pull."""

import pytest

from stackproof.runtimes.docker import containers, images
from stackproof.stacks.config import Container


def test_a_failed_pull_from_ngc_gets_the_login_hint():
    assert "$oauthtoken" in str(images.pull_failure("nvcr.io/nvidia/pytorch:25.06-py3", "unauthorized"))


@pytest.mark.parametrize(
    ("setting", "env", "network"),
    [
        ("auto", {}, "none"),
        ("auto", {"NCCL_SOCKET_IFNAME": "=lo"}, "none"),
        ("auto", {"NCCL_SOCKET_IFNAME": "eth0"}, "host"),
        ("host", {}, "host"),
    ],
)
def test_the_network_follows_the_interface_that_a_stack_names(setting, env, network):
    assert containers.network_for(Container(network=setting), env) == network
