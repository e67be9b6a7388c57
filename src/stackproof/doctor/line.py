"""What the doctor's checks share."""

from dataclasses import replace

from stackproof.store import DoctorResult, masking
from stackproof.system.redact import Redactor


def no_gpu(check: str, stack: str | None = None) -> DoctorResult:
    return DoctorResult(check, "could not check", "No GPU is in use.", "Run this on the GPU host.", stack)


def masked(result: DoctorResult, redactor: Redactor) -> DoctorResult:
    return replace(
        result,
        text=redactor.text(result.text),
        fix=result.fix and redactor.text(result.fix),
        stack=result.stack and masking.masked_spec(result.stack, redactor),
    )
