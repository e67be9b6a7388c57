"""Correct programs that stress start-up and teardown."""

from stackproof_suites.api.registry import group

group("init", "Start-up and teardown: must be ok", noun="start-up check", place=30)
