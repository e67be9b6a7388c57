"""Where stacks run. interface.py says what a runtime does, and table.py lists them."""
