"""Every option of the commands, each declared once. `--help` reads this package, so it imports nothing heavy."""
