"""Wording that every output shares."""

from stackproof.report.summary import Stack, Summary
from stackproof.store import Json


def verdict_label(summary: Json, verdict: str) -> str:
    """A pass without GPUs must never read as a pass."""
    if verdict != "pass" or summary["gpu_tested"]:
        return verdict
    return "pass on CPU" if summary["device"] == "cpu" else "pass without NCCL"


def newest_safe(summary: Json) -> str:
    """What goes before the name of the newest stack that passed."""
    return "Newest safe stack" if summary["gpu_tested"] else "Newest stack that passed, without a GPU test"


def stack_title(stack: Stack) -> str:
    return f"{stack.name} (baseline)" if stack.baseline else stack.name


def stack_verdict(summary: Summary, stack: Stack) -> str:
    label = verdict_label({"gpu_tested": summary.gpu_tested, "device": summary.device}, stack.verdict)
    return f"{label}, accepted" if stack.accepted else label
