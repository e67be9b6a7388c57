"""Decides from what was read on each node whether a running job is stuck."""
