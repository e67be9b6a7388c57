"""The mistakes and faults that real jobs meet. A stack is judged on how it fails, against the baseline."""

from stackproof_suites.hazard import at_start, at_work, between_nodes

__all__ = ["at_start", "at_work", "between_nodes"]
