"""What the tests share: the harness for the real command, synthetic runs, doubles, and jobs to watch."""
