"""What runs inside a stack. Needs only Python 3.6, the standard library and torch."""
