"""The work of each command, as functions that Python programs can call too."""
