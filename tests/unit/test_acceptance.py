"""A rule accepts the finding that it names, and no other in that check."""

import pytest

from stackproof.config import Acceptance
from stackproof.errors import UsageError
from stackproof.stacks import config_file
from stackproof.store import Skip
from support.histories import bench, judged, trials

BENCH, UNTIMED = "bench/all_reduce", "conform/reduce"
FINDINGS = {
    "10% slower": (BENCH, bench("new", 1.1)),
    "50% slower": (BENCH, bench("new", 1.5)),
    "benchmark crashes": (BENCH, trials("new", BENCH, crash=4)),
    "benchmark hangs": (BENCH, trials("new", BENCH, hang=3)),
    "error": (UNTIMED, trials("new", UNTIMED, error=1)),
    "lost": (UNTIMED, [Skip(stack="new", check=UNTIMED, reason="no reduce", cause="missing")]),
    "wrong": (UNTIMED, trials("new", UNTIMED, wrong=1)),
}


@pytest.mark.parametrize(
    ("rule", "covered"),
    [
        ({}, {"10% slower", "50% slower", "error", "lost"}),
        ({"limit": "12%"}, {"10% slower"}),
        ({"kind": "slowdown"}, {"10% slower", "50% slower"}),
        ({"kind": "crash"}, {"benchmark crashes"}),
        ({"kind": "missing"}, {"lost"}),
        ({"kind": "hang"}, {"benchmark hangs"}),
        ({"verdict": "hangs"}, {"benchmark hangs"}),
        ({"verdict": "wrong"}, {"wrong"}),
    ],
)
def test_what_a_rule_covers(rule, covered):
    def is_accepted(check, records):
        healthy = bench("old") if check == BENCH else trials("old", check, ok=1)
        rules = [Acceptance(check="*", reason="known", **rule)]
        return judged(healthy, records, accepted=rules, started="2026-01-01").stacks[1].accepted

    assert {name for name, finding in FINDINGS.items() if is_accepted(*finding)} == covered


@pytest.mark.parametrize("keys", ['limit = "a lot"', "limit = 0.1", 'limit = "5%"\nkind = "hang"', 'kind = "slow"'])
def test_a_rule_that_is_unclear_is_refused(tmp_path, keys):
    (tmp_path / "c.toml").write_text(f'[[accept]]\ncheck = "{BENCH}"\nreason = "known"\n{keys}\n')
    with pytest.raises(UsageError, match=r"accept\.(limit|kind)"):
        config_file.load(tmp_path / "c.toml")
