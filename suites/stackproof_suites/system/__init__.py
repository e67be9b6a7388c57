"""Processes, ports and network adapters, with the standard library alone."""
