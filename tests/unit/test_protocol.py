"""The messages between host and stack, and the registry of checks."""

import json
import subprocess

import pytest

from stackproof.errors import HarnessFault
from stackproof.run import messages
from stackproof.store import Trial
from stackproof_suites import protocol
from stackproof_suites.api import registry
from stackproof_suites.protocol import (
    Evidence,
    Failure,
    GroupProgress,
    LaunchResult,
    Outcome,
    Phase,
    ProcessState,
    RankSnapshot,
    Sample,
    Tags,
    Timeline,
    TrialResult,
    from_json,
    to_json,
)

RANK = RankSnapshot(
    rank=1,
    world=2,
    outcome=Outcome.HANG,
    phase=Phase.WORK,
    state=ProcessState.SLEEPING,
    groups={"world": GroupProgress(None, "all_reduce", 3, 3, 2)},
    timeline=Timeline([(Phase.IMPORT, 0.0), (Phase.WORK, 0.5)], 0.6, 31.0),
)
TRIAL = TrialResult(
    "bench/all_reduce",
    Failure(Outcome.HANG, Phase.WORK, evidence=Evidence([RANK])),
    samples=[Sample(8, "float32", "pipelined", "all_reduce", 1.0, [12.5])],
)
RESULT = LaunchResult([TRIAL], 2, 1, Tags(round=3), "fork", 31.0, {Phase.IMPORT: 0.1}, {Phase.WORK: 30.0})


def sent():
    return json.loads(json.dumps(to_json(RESULT)))


def test_a_message_arrives_as_it_was_sent_in_a_stack_and_on_the_host():
    for received in (from_json(LaunchResult, sent()), messages.validate(LaunchResult, sent())):
        assert received == RESULT
        rank = received.trials[0].failure.evidence.ranks[0]
        assert rank.timeline.marks[1][0] is Phase.WORK
        assert rank.groups["world"].unfinished


def test_python_36_reads_it_too(oldest):
    script = (
        "import json, sys; from stackproof_suites.protocol import *\n"
        "result = from_json(LaunchResult, json.load(sys.stdin))\n"
        "assert result.failures[0].evidence.ranks[0].phase is Phase.WORK\n"
        "assert '{}'.format(Phase.WORK) == 'work'\n"
        "print(json.dumps(to_json(result)))"
    )
    command = [oldest.removeprefix("python:"), "-B", "-c", script]
    folder = protocol.__file__.rsplit("/", 2)[0]
    echoed = subprocess.run(command, input=json.dumps(sent()), cwd=folder, capture_output=True, text=True, check=True)
    assert json.loads(echoed.stdout) == sent()


@pytest.mark.parametrize(
    ("change", "place"),
    [({"phse": "work"}, "phse"), ({"phase": "working"}, "phase"), ({"stack": 3}, "stack")],
)
def test_the_host_refuses_an_unknown_field_or_value_however_deep(change, place):
    document = sent()
    document["trials"][0]["failure"]["evidence"]["ranks"][0].update(change)
    with pytest.raises(HarnessFault, match=rf"trials.0.failure.evidence.ranks.0.{place}"):
        messages.validate(LaunchResult, document)


def test_a_stack_refuses_an_unknown_field():
    with pytest.raises(KeyError, match="rund"):
        from_json(Tags, {"rund": 1})


def test_a_record_refuses_a_misspelt_field_and_stores_messages_as_objects():
    with pytest.raises(ValueError, match="confirmng"):
        Trial(stack="s", check="c", outcome="ok", ranks=2, confirmng=True)
    stored = messages.as_trial("s", RESULT, TRIAL).model_dump(mode="json")
    assert stored["evidence"]["ranks"][0]["groups"]["world"]["entered"] == 3
    assert Trial.model_validate(stored).evidence.ranks == [RANK]


@pytest.mark.parametrize(("name", "words"), [("init/startup", "Two checks are called"), ("startup", "GROUP/NAME")])
def test_a_check_needs_a_name_of_its_own(name, words):
    before = registry.all_checks()["init/startup"]
    with pytest.raises(ValueError, match=words):
        registry.check(name, "")(print)
    assert registry.plain_start() is before
