"""The checks, in one folder per group."""
