"""Runs each stack on this host, in Docker or as plain processes, whichever suits it."""
