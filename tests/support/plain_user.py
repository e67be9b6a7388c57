"""Runs a command as another user than root."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.harness import unavailable

NOBODY = 65534
# The interpreters may lie in root's own folder. A private mount namespace shows the user just those.
_OPENING = """
for path in $CLOSED; do
  copy=$(mktemp -d -p "$HOME"); mount -t tmpfs -o mode=755 tmpfs "$copy"
  for entry in $NEEDED; do
    case $entry in "$path"/*) mkdir -p "$copy${entry#"$path"}"; mount --rbind "$entry" "$copy${entry#"$path"}" ;; esac
  done
  mount --rbind "$copy" "$path"
done
exec "$@"
"""


def prefix(home, user=NOBODY, groups=(), needed=()):
    """The words before the command. None are needed if the tests run as a plain user."""
    if os.geteuid():
        return []
    if not shutil.which("setpriv") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        unavailable("mount namespaces and setpriv, to run as another user than root")
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, *needed)}
    closed = sorted({str(folder) for path in needed for folder in path.parents if not folder.stat().st_mode & 1})
    variables = [f"HOME={home}", f"CLOSED={' '.join(closed)}", f"NEEDED={' '.join(map(str, needed))}"]
    members = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    become = ["setpriv", f"--reuid={user}", f"--regid={user}", members]
    return ["env", *variables, "unshare", "--mount", "sh", "-c", _OPENING, "sh", *become]
