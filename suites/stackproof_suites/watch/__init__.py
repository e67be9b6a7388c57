"""Follows the user's own job: `tracker` and `hooks` run inside it, and the rest beside it."""
