"""The mistakes and faults that real jobs meet. A stack is judged on how it fails, against the baseline."""

from stackproof_suites.checks.hazard import across_nodes, at_start, at_work

__all__ = ["across_nodes", "at_start", "at_work"]
