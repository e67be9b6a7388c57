"""`nox -s releases`: every check on every release of torch. docs/development.md says how to settle a failure."""
