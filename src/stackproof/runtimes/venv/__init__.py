"""Stacks as virtual environments, and as interpreters that the user already has."""
