"""Tells what this user has made on other machines from what others have."""

import hashlib
import os
import platform

from stackproof.system import paths


def name() -> str:
    """Return an id for this user, host and cache. Runs with the same id share the lock that keeps `clean` away."""
    return hashlib.sha256(os.fsencode(f"{platform.node()}\0{os.getuid()}\0{paths.cache()}")).hexdigest()[:16]
