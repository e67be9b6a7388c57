"""Gets an image to other hosts: by a name of the user's, through a registry, or as a file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import docker
from docker.errors import APIError
from docker.utils import parse_repository_tag

from stackproof.errors import HarnessFault, UsageError
from stackproof.runtimes.docker import images
from stackproof.runtimes.interface import Log
from stackproof.system import debug
from stackproof.system.files import replacing
from stackproof.system.redact import masked_name

PLACEHOLDER = "{name}"
_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_TAG = re.compile(rf"(?:[A-Za-z0-9.-]+(?::\d+)?/)?{_WORD}(?:/{_WORD})*(?::\w[\w.-]{{0,127}})?", re.ASCII)
_LONGEST_NAME = 100
_CHUNK_BYTES = 1 << 20


def tags_for(template: str, names: Sequence[str]) -> dict[str, str]:
    """Return the tag of each stack, by its name. Raise UsageError unless the tags are valid and distinct."""
    tags = {}
    for name in names:
        word = re.sub(r"\.*[^a-z0-9.][^a-z0-9]*|\.\.+", "-", name.lower())[:_LONGEST_NAME].strip("-.")
        tag = template.replace(PLACEHOLDER, word)
        if not _TAG.fullmatch(tag):
            raise UsageError(
                f"--tag {masked_name(tag)!r} is not an image name. Write it in lower case, like team/proof:2.9.1."
            )
        tags[name] = tag if parse_repository_tag(tag)[1] else f"{tag}:latest"
    if len(set(tags.values())) < len(tags):
        fix = "Give each stack its own name=" if PLACEHOLDER in template else f"Write it like proof:{PLACEHOLDER}"
        raise UsageError(f"--tag would give several stacks one name. {fix}.")
    return tags


def name(client: docker.DockerClient, image: str, tag: str) -> None:
    client.api.tag(image, *parse_repository_tag(tag))


def push(client: docker.DockerClient, image: str, tag: str, log: Log = debug.log.debug) -> None:
    """Give an image this tag, and send it to the tag's registry with the user's own login."""
    name(client, image, tag)
    repository, version = parse_repository_tag(tag)
    login = images.login_for(repository, log)
    problem = None
    try:
        for event in client.api.push(repository, version, stream=True, decode=True, auth_config=login):
            problem = problem or images.error_in(event)
            log(images.progress_in(event))
    except APIError as error:
        problem = images.explain(error)
    if problem:
        raise HarnessFault(
            f"{tag} is built, but cannot be pushed: {problem.rstrip('.')}. Check the name, and `docker login`."
        )


def export(client: docker.DockerClient, tags: Sequence[str], out: IO[bytes]) -> None:
    """Write one archive for `docker load`, in which the images share their layers.

    The SDK's own call takes only one image, and gives up while Docker is still copying a large one.
    """
    api = client.api
    with api.get(f"{api.base_url}/v{api.api_version}/images/get", params={"names": tags}, stream=True) as answer:
        answer.raise_for_status()
        out.writelines(answer.iter_content(_CHUNK_BYTES))
    out.flush()


def save(client: docker.DockerClient, tags: Sequence[str], path: Path) -> None:
    with replacing(path) as part, part.open("wb") as out:
        export(client, tags, out)
