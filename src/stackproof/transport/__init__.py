"""How the suites reach a stack, and how messages pass between the host and the stack."""
