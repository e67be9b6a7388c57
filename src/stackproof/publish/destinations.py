"""Where a site lives. Two publishers at once both land: a folder is locked, and a push is retried."""

import fcntl
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from stackproof.errors import HarnessFault, UsageError
from stackproof.publish import site
from stackproof.publish.site import Page
from stackproof.system.redact import Redactor

DEFAULT_BRANCH = "gh-pages"
PUSHES = 20
GIT_LIMIT_S = 600
_URL = re.compile(r"[a-z][a-z0-9+]*://|[\w.-]+@[\w.-]+:")
# In a hook or an alias these point at the user's own checkout.
_CHECKOUT_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


def to_folder(root: Path, pages: Sequence[Page]) -> bool:
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = os.open(root / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UsageError(f"{root} cannot be written: {error.strerror}. Choose another folder.") from None
    with open(lock) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        return site.add(root, pages)


def _git(
    *arguments: str, cwd: Path | None = None, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        command = ["git", *arguments]
        return subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, errors="replace", timeout=GIT_LIMIT_S
        )
    except FileNotFoundError:
        raise UsageError("git is not installed. Install it, or publish to a folder.") from None
    except subprocess.TimeoutExpired:
        raise HarnessFault(f"git {arguments[0]} did not end in {GIT_LIMIT_S} s.") from None


def remote_of(destination: str, branch: str | None) -> tuple[str, str] | None:
    """The URL and the branch, if the destination is a git remote and not a folder."""
    place, mark, named = destination.rpartition("#") if not os.path.exists(destination) else ("", "", "")
    place, branch = (place, branch or named) if mark else (destination, branch)
    bare = all(os.path.exists(os.path.join(place, name)) for name in ("HEAD", "objects"))
    if not os.path.exists(place) and re.fullmatch(r"\w[\w.-]*", place):
        try:
            if url := _git("remote", "get-url", "--push", place).stdout.strip():
                place, bare = url, True
        except UsageError:  # no git, so no remotes
            pass
    if not (branch or bare or _URL.match(place) or place.endswith(".git")):
        return None
    branch = branch or DEFAULT_BRANCH
    if _git("check-ref-format", f"refs/heads/{branch}").returncode:
        raise UsageError(f"{branch!r} cannot name a branch. Choose one like {DEFAULT_BRANCH}.")
    return os.path.abspath(place) if os.path.exists(place) else place, branch


def _environment(anonymous: bool) -> dict[str, str]:
    """The logins of the checkout that we are in, as CI sets them up, without anything that would write to it."""
    env = {name: value for name, value in os.environ.items() if name not in _CHECKOUT_VARIABLES}
    pattern = r"^(http\.|credential\.|url\.|core\.sshcommand|user\.)"
    listed = _git("config", "--local", "--includes", "--null", "--get-regexp", pattern).stdout
    pairs = [entry.partition("\n")[::2] for entry in listed.split("\0") if entry]
    first = int(env.get("GIT_CONFIG_COUNT", 0))
    for number, (key, value) in enumerate(pairs, start=first):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    env["GIT_CONFIG_COUNT"] = str(first + len(pairs))
    if anonymous or not _git("config", "user.email").stdout:
        for role in ("AUTHOR", "COMMITTER"):
            env |= {f"GIT_{role}_NAME": "stackproof", f"GIT_{role}_EMAIL": "stackproof@localhost"}
    return env


def to_branch(url: str, branch: str, below: Path, pages: Sequence[Page]) -> bool:
    anonymous, ref = any(page.redacted for page in pages), f"refs/heads/{branch}"
    env, redactor = _environment(anonymous), Redactor([{"url": url}])
    with tempfile.TemporaryDirectory(prefix="stackproof-") as folder:
        clone = Path(folder)

        def git(*arguments: str) -> str:
            done = _git(*arguments, cwd=clone, env=env)
            if done.returncode:
                raise HarnessFault(redactor.text(f"git {arguments[0]} failed: {' '.join(done.stderr.split())}"))
            return done.stdout

        git("init", "--quiet", "--template=")
        for attempt in range(PUSHES):
            if tip := git("ls-remote", "--", url, ref):
                git("fetch", "--quiet", "--depth=1", "--", url, ref)
                git("reset", "--quiet", "--hard", "FETCH_HEAD")
            if not (clone / below).resolve().is_relative_to(clone.resolve()):
                raise UsageError(f"{below} leads out of the branch. Choose another --folder.")
            site.add(clone / below, pages)
            if not tip:  # GitHub Pages then serves the files as they are
                (clone / ".nojekyll").touch()
            git("add", "--all", "--force")
            if not git("status", "--porcelain"):
                return False
            signing = ["--no-gpg-sign"] * anonymous
            git("commit", "--quiet", "--no-verify", *signing, "-m", "Publish " + ", ".join(page.id for page in pages))
            try:
                git("push", "--quiet", "--", url, f"HEAD:{ref}")
            except HarnessFault as refusal:
                # Unless the branch has moved or is being moved, it was not another publisher.
                if git("ls-remote", "--", url, ref) == tip and "lock" not in str(refusal):
                    raise
                time.sleep(random.uniform(0, 0.3 * (attempt + 1)))
                git("update-ref", "-d", "HEAD")
            else:
                return True
    raise HarnessFault(f"{branch} changed under each of {PUSHES} pushes. Try again.")
