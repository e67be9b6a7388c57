"""The judge on whole simulated runs, which take too long for the unit tier."""

import pytest

from benchmark import simulation


@pytest.mark.parametrize("noise", simulation.NOISES)
def test_simulated_runs_raise_no_false_alarm(noise):
    assert not any(simulation.simulate(seed, noise) for seed in range(10))


@pytest.mark.parametrize(
    "planted",
    [
        {"slowdown": 1.08, "sd": 0.015, "rounds": 8},
        {"slowdown": 2.0, "sd": 0.15, "rounds": 6},
        {"slowdown": 1.3, "sd": 0.015, "sizes": [256 << 20]},
    ],
)
def test_simulated_slowdowns_are_found(planted):
    assert all(simulation.found(simulation.simulate(seed, **planted)) for seed in range(10))
