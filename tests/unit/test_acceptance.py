"""A rule accepts the finding that it names, and no other in that check."""

from pathlib import Path

import pytest

from stackproof.config import Acceptance
from stackproof.errors import UsageError
from stackproof.judge import commands
from stackproof.report.words import caveats, reasons
from stackproof.run.manifest import entries
from stackproof.stacks import config_file
from stackproof.stacks.spec import parse, with_unique_names
from stackproof.store import Manifest, Run, Skip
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


@pytest.mark.parametrize(
    ("finding", "needed"), [("wrong", 'verdict = "wrong"'), ("benchmark crashes", 'kind = "crash"')]
)
def test_a_rule_that_just_misses_a_finding_is_told_what_it_needs(finding, needed):
    check, records = FINDINGS[finding]
    healthy = bench("old") if check == BENCH else trials("old", check, ok=1)
    rules = [Acceptance(check=check, reason="known"), Acceptance(check="hazard/*", reason="not in this run")]
    (warning,) = caveats.about_acceptances(judged(healthy, records, accepted=rules, started="2026-01-01"))
    assert f"rule for {check} does not cover the finding on new. To cover it, the rule needs {needed}," in warning


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ('kind = "wrong"', 'write verdict = "wrong" in place of kind'),
        ('verdict = "wrong"\nlimit = "90%"', "never `wrong`"),
    ],
)
def test_a_rule_that_could_never_accept_a_wrong_result_is_refused(tmp_path, keys, advice):
    (tmp_path / "c.toml").write_text(f'[[accept]]\ncheck = "workload/train"\nreason = "known"\n{keys}\n')
    with pytest.raises(UsageError, match=advice):
        config_file.load(tmp_path / "c.toml")


def test_the_command_that_shows_a_finding_again_keeps_the_names_that_rules_go_by():
    stacks = with_unique_names([parse("image:a"), parse("image:a"), parse("image:b,name=upgrade")])
    run = Run(Path(), Manifest(device="cpu", ranks=2, stacks=entries(stacks), checks={}))
    command = commands.rerun(run, list(run.entries), [UNTIMED])
    assert command.startswith("stackproof matrix image:a image:a image:b,name=upgrade --only")


def test_a_failure_in_a_check_that_the_baseline_skipped_says_so():
    skip = Skip(stack="old", check=UNTIMED, reason="no reduce on gloo", cause="missing")
    reason = judged([skip], trials("new", UNTIMED, wrong=1)).stacks[1].reasons[0]
    assert "The baseline skipped this check (no reduce on gloo)" in reasons.text_of(reason)
