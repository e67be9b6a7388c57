"""`publish`: adds runs to a static site."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stackproof import store
from stackproof.errors import UsageError
from stackproof.options.commands import PublishOptions
from stackproof.publish import destinations, site

EXAMPLE = "example"  # the run that comes with a checkout


@dataclass(frozen=True)
class Published:
    runs: list[str]
    changed: bool
    site: str


def run(destination: str, runs: Sequence[str], options: PublishOptions) -> Published:
    folder = options.folder
    if folder.is_absolute() or {"..", ".git"} & set(folder.parts):
        raise UsageError(f"--folder {folder} must lie inside the destination, like reports/gpu.")
    stored = [store.load(store.find(options.results, wanted)) for wanted in runs or [""]]
    if not runs and stored[0].folder.name == EXAMPLE:
        raise UsageError(f"{options.results} holds no run but the example. Make one with `matrix`, or name the run.")
    remote = destinations.remote_of(destination, options.branch)
    pages = [site.page(stored_run, options.redact, options.with_output) for stored_run in stored]
    ids = [page.id for page in pages]
    if remote:
        url, branch = remote
        return Published(ids, destinations.to_branch(url, branch, folder, pages), f"the branch {branch} of {url}")
    root = Path(destination).expanduser().absolute() / folder
    return Published(ids, destinations.to_folder(root, pages), str(root / "index.html"))
