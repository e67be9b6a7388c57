"""Validates what a stack sends, and turns it into records."""

import functools
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from stackproof.errors import HarnessFault
from stackproof.store import Trial
from stackproof_suites.protocol import Failure, LaunchResult, Outcome, TrialResult

Message = TypeVar("Message")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def validate(kind: type[Message], document: object) -> Message:
    """Return a message as one of the protocol's classes. A wrong, missing or unknown field is a harness fault."""
    try:
        message: Message = _adapter(kind).validate_python(document)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise HarnessFault(f"the stack sent a {kind.__name__} that is not valid ({place}: {first['msg']})") from None
    return message


def with_failure(trial: Trial, failure: Failure | None) -> Trial:
    if failure:
        trial.outcome = failure.outcome
        trial.phase = failure.phase
        trial.message = failure.message
        trial.failed_after_s = failure.after_s
        trial.evidence = failure.evidence
    return trial


def as_trial(stack: str, launch: LaunchResult, result: TrialResult) -> Trial:
    trial = Trial(
        stack=stack,
        check=result.check,
        outcome=Outcome.OK,
        ranks=launch.ranks,
        nodes=launch.nodes,
        round=launch.tags.round,
        look=launch.tags.look,
        confirming=launch.tags.confirming,
        overlapped=launch.tags.overlapped,
        launcher=launch.launcher,
        phases_s=launch.phases_s,
        lookup_stall=launch.lookup_stall,
        notes=result.notes,
        samples=result.samples,
        wrong=result.wrong,
        readings=result.readings,
        shown=result.shown,
        kernels=result.kernels,
        failed_parts=result.failed_parts,
        results=result.results,
        caveats=result.caveats,
    )
    return with_failure(trial, result.failure)
