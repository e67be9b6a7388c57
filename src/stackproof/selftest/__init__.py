"""Tests stackproof itself on this host's GPUs, and keeps what they really said."""
