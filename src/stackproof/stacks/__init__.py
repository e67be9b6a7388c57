"""What to test: the stack forms, the catalog of builds, and the config file."""
