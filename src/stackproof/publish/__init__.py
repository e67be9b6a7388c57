"""Adding runs to a static site, in a folder or on a branch of a git remote."""
