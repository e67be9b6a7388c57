"""The mistakes and faults that real jobs meet. A stack is judged on how it fails, against the baseline."""

from stackproof_suites.api.registry import group

group(
    "hazard",
    "Hazards: mistakes on purpose. A prompt error is good; only a change from the baseline counts",
    noun="hazard",
    place=90,
    must_be_ok=False,
)
