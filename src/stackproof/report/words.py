"""Wording that every output shares."""

from stackproof.store import Json


def verdict_label(summary: Json, verdict: str) -> str:
    """A pass without GPUs must never read as a pass."""
    if verdict != "pass" or summary["gpu_tested"]:
        return verdict
    return "pass on CPU" if summary["device"] == "cpu" else "pass without NCCL"


def newest_safe(summary: Json) -> str:
    """What goes before the name of the newest stack that passed."""
    return "Newest safe stack" if summary["gpu_tested"] else "Newest stack that passed, without a GPU test"
