"""The GPUs of a host."""
