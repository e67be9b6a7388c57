"""Saving and loading with torch.distributed.checkpoint."""

import contextlib
from typing import Any, Dict, Iterator

from stackproof_suites.api import optional

State = Dict[str, Any]


def require(name: str) -> Any:
    return optional.require("distributed checkpoint", name, "checkpoint", "checkpoint.state_dict")


@contextlib.contextmanager
def _plain_errors(verb: str) -> Iterator[None]:
    """Raise RuntimeError for a CheckpointException, which is no Exception and holds every rank's traceback."""
    checkpoint_error = require("CheckpointException")
    try:
        yield
    except checkpoint_error as error:
        first_failure, *_ = error.failures.values()
        cause = first_failure[0]
        raise RuntimeError(f"the distributed checkpoint cannot be {verb}: {optional.first_line(cause)}") from cause


def save(state: State, folder: str) -> Any:
    """Save a checkpoint, and return its metadata."""
    with _plain_errors("saved"):
        return require("save")(state, storage_writer=require("FileSystemWriter")(folder))


def load(state: State, folder: str, **options: Any) -> None:
    with _plain_errors("loaded"):
        require("load")(state, storage_reader=require("FileSystemReader")(folder), **options)
