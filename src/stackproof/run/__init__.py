"""Running the checks: one supervisor per stack, and the order of turns."""
