"""Where a site lives. So that two publishers at once lose nothing, a folder is locked and a push is retried."""

import contextlib
import difflib
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import filelock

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
    """Add the runs to a site in a folder, and return whether anything changed."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(root / ".lock").acquire()
    except OSError as error:
        raise UsageError(f"{root} cannot be written: {error.strerror}. Choose another folder.") from None
    with held:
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


def _remotes() -> list[str]:
    """Name the remotes of the checkout that we are in."""
    with contextlib.suppress(UsageError):  # no git, so no remotes
        return _git("remote").stdout.split()
    return []


def _url_of_remote(name: str, branch: str | None) -> str | None:
    """Return where the remote of this name pushes to."""
    if name not in _remotes():
        return None
    if os.path.exists(name) and not branch:
        raise UsageError(f"{name} is both a remote and a folder. Write {name}#{DEFAULT_BRANCH} or ./{name}.")
    return _git("remote", "get-url", "--push", name).stdout.strip()


def _refuse_a_mistyped_remote(place: str) -> None:
    """A new folder is made without a question, so a name that was meant for another machine must not become one."""
    if os.path.exists(place) or place.startswith(("/", ".", "~")):
        return
    first, _, rest = place.partition("/")
    as_a_folder = f"For a new folder of that name, write ./{place}."
    if ":" in first:
        raise UsageError(f"{place} is no git remote. Publish to a folder and copy that, or give a URL. {as_a_folder}")
    if similar := difflib.get_close_matches(first.lower(), _remotes(), n=1, cutoff=0.75):
        meant = f"{similar[0]}#{rest}" if rest else similar[0]
        raise UsageError(f"There is no remote or folder {place!r}. Did you mean {meant!r}? {as_a_folder}")


def _is_repository(place: str) -> bool:
    bare = all(os.path.exists(os.path.join(place, name)) for name in ("HEAD", "objects"))
    return bare or place.endswith(".git") or bool(_URL.match(place))


def remote_of(destination: str, branch: str | None) -> tuple[str, str] | None:
    """Return the URL and the branch, if the destination is a git remote and not a folder."""
    place = destination
    if "#" in destination and not os.path.exists(destination):
        place, _, named = destination.rpartition("#")
        branch = branch or named
    if url := _url_of_remote(place, branch):
        place = url
    elif not _is_repository(place):
        _refuse_a_mistyped_remote(place)
        if not branch:
            return None
    branch = branch or DEFAULT_BRANCH
    if _git("check-ref-format", f"refs/heads/{branch}").returncode:
        raise UsageError(f"{branch!r} cannot name a branch. Choose one like {DEFAULT_BRANCH}.")
    return os.path.abspath(place) if os.path.exists(place) else place, branch


def _environment(anonymous: bool) -> dict[str, str]:
    """Give git the logins of the checkout that we are in, as CI sets them up, and no way to write to it."""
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


class _Clone:
    """A throwaway clone of one branch."""

    def __init__(self, folder: Path, url: str, branch: str, anonymous: bool) -> None:
        self._folder = folder
        self._url = url
        self._ref = f"refs/heads/{branch}"
        self._anonymous = anonymous
        self._env = _environment(anonymous)
        self._run("init", "--quiet", "--template=")

    def _run(self, *arguments: str) -> str:
        done = _git(*arguments, cwd=self._folder, env=self._env)
        if done.returncode:
            message = f"git {arguments[0]} failed: {' '.join(done.stderr.split())}"
            raise HarnessFault(Redactor([{"url": self._url}]).text(message))
        return done.stdout

    def _remote_tip(self) -> str:
        return self._run("ls-remote", "--", self._url, self._ref)

    def fetch(self) -> str:
        """Check out the remote's branch, and return its tip. That is empty if there is no such branch yet."""
        tip = self._remote_tip()
        if tip:
            self._run("fetch", "--quiet", "--depth=1", "--", self._url, self._ref)
            self._run("reset", "--quiet", "--hard", "FETCH_HEAD")
        return tip

    def is_default_branch(self) -> bool:
        return f"ref: {self._ref}\t" in self._run("ls-remote", "--symref", "--", self._url, "HEAD")

    def commit(self, message: str) -> bool:
        """Commit every file, and return whether any had changed."""
        self._run("add", "--all", "--force")
        if not self._run("status", "--porcelain"):
            return False
        signing = ["--no-gpg-sign"] if self._anonymous else []
        self._run("commit", "--quiet", "--no-verify", *signing, "-m", message)
        return True

    def push(self, tip: str) -> bool:
        """Push onto `tip`. If another publisher came first, drop the commit and return False."""
        try:
            self._run("push", "--quiet", "--", self._url, f"HEAD:{self._ref}")
        except HarnessFault as refusal:
            # Unless the branch has moved or is being moved, it was not another publisher.
            if self._remote_tip() == tip and "lock" not in str(refusal):
                raise
            self._run("update-ref", "-d", "HEAD")
            return False
        return True


def to_branch(url: str, branch: str, below: Path, pages: Sequence[Page]) -> bool:
    """Add the runs to a site in the folder `below` of a remote's branch, and return whether anything changed."""
    with tempfile.TemporaryDirectory(prefix="stackproof-") as name:
        folder = Path(name)
        clone = _Clone(folder, url, branch, anonymous=any(page.redacted for page in pages))
        for attempt in range(PUSHES):
            tip = clone.fetch()
            if not (folder / below).resolve().is_relative_to(folder.resolve()):
                raise UsageError(f"{below} leads out of the branch. Choose another --folder.")
            if tip and below == Path() and not site.is_at(folder) and clone.is_default_branch():
                raise UsageError(
                    f"{branch} is the repository's default branch, and has no site at its top. "
                    f"Leave out the branch to use {DEFAULT_BRANCH}, or name a folder in it with --folder NAME."
                )
            site.add(folder / below, pages)
            if not tip:  # GitHub Pages then serves the files as they are
                (folder / ".nojekyll").touch()
            if not clone.commit("Publish " + ", ".join(page.id for page in pages)):
                return False
            if clone.push(tip):
                return True
            time.sleep(random.uniform(0, 0.3 * (attempt + 1)))
    raise HarnessFault(f"{branch} changed under each of {PUSHES} pushes. Try again.")
