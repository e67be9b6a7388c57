"""Stacks that run across the nodes of a Slurm allocation. Slurm does the scheduling."""
