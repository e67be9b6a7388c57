"""Where a stack runs: in a container, or as a process of this host."""
