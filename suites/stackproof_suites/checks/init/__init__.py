"""Correct programs that stress start-up and teardown."""

from stackproof_suites.checks.init import programs, started_by

__all__ = ["programs", "started_by"]
