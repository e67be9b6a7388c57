"""`stackproof base`, with a double of mmdebstrap and the real engine."""

import os
import uuid

import pytest

from stackproof.errors import HarnessFault
from stackproof.runtimes.docker import base_image

# The archive follows the name of the Debian release, and the user's arguments follow the archive.
MMDEBSTRAP = """#!/bin/sh
while [ "$1" != bookworm ]; do shift; done
tar -cf "$2" -C "$(dirname "$0")" mmdebstrap
exit "$3"
"""


def test_the_archive_becomes_an_image_unless_mmdebstrap_fails(engine, tmp_path, monkeypatch):
    (tmp_path / "mmdebstrap").write_text(MMDEBSTRAP)
    (tmp_path / "mmdebstrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    tag = f"stackproof-test/base:{uuid.uuid4().hex[:8]}"
    with pytest.raises(HarnessFault, match="status 7"):
        base_image.make(["7"], tag)
    base_image.make(["0"], tag)
    try:
        assert engine.images.get(tag).attrs["Config"]["Env"][0].startswith("PATH=/usr/local/sbin")
    finally:
        engine.images.remove(tag)
