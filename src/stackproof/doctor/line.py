"""One answer of the doctor."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DoctorResult:
    check: str
    status: Literal["ok", "warning", "failure", "could not check"]
    text: str
    fix: str | None = None
    stack: str | None = None


def no_gpu(check: str, stack: str | None = None) -> DoctorResult:
    return DoctorResult(check, "could not check", "No GPU is in use.", "Run this on the GPU host.", stack)
