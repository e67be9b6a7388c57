"""Each known defect has a script of plain torch in defects/, which fails on the releases that have it."""

import hashlib
import os
import subprocess
from pathlib import Path

from packaging.version import Version

from stackproof.diagnose import defects
from support.harness import loopback_only

SCRIPTS = Path(__file__).parent / "defects"
LIMIT_S = 600


def script(defect):
    return SCRIPTS / f"{defect.id.replace('-', '_')}.py"


def key(defect):
    """A proof that has changed must run again."""
    return f"{defect.id} {hashlib.sha256(script(defect).read_bytes()).hexdigest()[:12]}"


def wanted(version, device):
    """The defects that this release has, and those that its minor release mends."""

    def mends(defect):
        return defect.mended_in and Version(defect.mended_in).release[:2] == Version(version).release[:2]

    return [each for each in defects.table() if device in each.devices and (each.affects(version) or mends(each))]


def shows(defect, python, env, log):
    """True if the proof fails with the words of its "Fails with" line, False if it passes, and otherwise None."""
    header = dict(line[2:].split(": ", 1) for line in script(defect).read_text().splitlines() if line.startswith("# "))
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={header['Ranks']}", "--master_addr=127.0.0.1"]
    command = ["timeout", str(LIMIT_S), *loopback_only(), python, *launcher, script(defect)]
    with log.open("w") as out:
        ended = subprocess.run(command, env=os.environ | env, stdout=out, stderr=out, cwd=log.parent)
    if ended.returncode == 0:
        return False
    return True if header["Fails with"] in log.read_text(errors="replace") else None
