"""What is taken from the ranks of a failed trial."""
