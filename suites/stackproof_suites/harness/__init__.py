"""The chain of processes inside a stack, from the reaper down to each rank."""
