"""Stacks as Docker images."""
