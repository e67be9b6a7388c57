"""Verdicts, as a pure function of a stored run."""
