"""The table of known defects, against real failures that the releases gave."""

import json
from pathlib import Path

import pytest

from releases import page, proofs
from stackproof.diagnose import defects
from stackproof.report.summarise import summarise
from stackproof.store import StackFacts, Trial
from support.harness import ROOT
from support.histories import judged

STORED = [json.loads(line) for line in (ROOT / "tests/data/defects.jsonl").read_text().splitlines()]
TABLE = {defect.id: defect for defect in defects.table()}
each_stored = pytest.mark.parametrize("stored", STORED, ids=lambda stored: f"{stored['defect']}-{stored['device']}")


def summary_of(stored, torch=None, **changes):
    trial = Trial.model_validate(stored["trial"] | {"stack": "it"} | changes)
    facts = StackFacts(stack="it", observed={"torch": torch or stored["torch"]})
    return summarise(judged(facts, trial, stacks=["it"], device=stored["device"]), Path("index.html"))


def test_each_defect_has_a_proof_a_stored_failure_and_its_place_on_the_page():
    assert {path.stem.replace("_", "-") for path in proofs.SCRIPTS.glob("*.py")} == set(TABLE)
    assert {stored["defect"] for stored in STORED} == set(TABLE)
    assert page.PATH.read_text() == page.text(), "run `nox -s releases -- --table`"


@each_stored
def test_a_real_failure_is_named_with_its_release_and_the_one_that_mends_it(stored):
    summary = summary_of(stored)
    release, mended_in = stored["torch"].partition("+")[0], TABLE[stored["defect"]].mended_in
    assert summary.checks[0].known_defect.id == stored["defect"]
    assert f"a known defect of torch {release}, mended in {mended_in}" in summary.stacks[0].decision


@each_stored
def test_neither_the_failure_nor_the_release_decides_alone(stored):
    assert summary_of(stored, torch=TABLE[stored["defect"]].mended_in).checks[0].known_defect is None
    other = {"message": "RuntimeError: something else", "evidence": {}, "wrong": []}
    assert summary_of(stored, **other).checks[0].known_defect is None
