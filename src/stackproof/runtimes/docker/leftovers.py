"""stackproof's own containers, volumes and images, known by a name or a label that only we give."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import docker

from stackproof.runtimes.docker import containers, images
from stackproof.runtimes.leftover import Leftover
from stackproof.transport import shared_folder


def _leftover(kind: str, name: str, size: int, remove: Callable[[], object]) -> Leftover:
    def remove_or_explain() -> None:
        try:
            remove()
        except images.ENGINE_ERRORS as error:
            raise OSError(images.explain(error)) from None

    return Leftover(kind, name, size, remove_or_explain)


def _containers(client: docker.DockerClient) -> Iterator[Leftover]:
    for container in client.containers.list(all=True, filters={"label": containers.LABEL}, ignore_removed=True):
        name = str(container.name)
        if name.startswith("stackproof-") and shared_folder.is_abandoned(Path(container.labels[containers.LABEL])):
            yield _leftover("container", name, 0, functools.partial(container.remove, force=True))


def _volumes(client: docker.DockerClient) -> Iterator[Leftover]:
    """Yield the volumes that a workload wrote to in a run that was killed."""
    for volume in client.volumes.list(filters={"label": containers.LABEL}):
        exchange = Path(volume.attrs["Labels"][containers.LABEL])
        if volume.name.startswith("stackproof-") and shared_folder.is_abandoned(exchange):
            yield _leftover("volume", volume.name, 0, volume.remove)


def _images(client: docker.DockerClient) -> Iterator[Leftover]:
    ours = client.images.list(images.REPOSITORY)
    for image in sorted(ours, key=lambda image: -len(image.attrs["RootFS"]["Layers"])):
        # By tag, so that an image which the user has also tagged, or built on, stays.
        for tag in image.tags:
            if tag.startswith(images.REPOSITORY + ":"):
                yield _leftover("image", tag, image.attrs["Size"], functools.partial(client.images.remove, tag))
    for image in client.images.list(filters={"dangling": True}):
        if images.BUILD_FOLDER in image.history()[0]["CreatedBy"]:  # from a build that was cut short
            yield _leftover("image", image.short_id, image.attrs["Size"], image.remove)


def find() -> Iterator[Leftover]:
    with contextlib.suppress(*images.ENGINE_ERRORS):
        client = docker.from_env()
        yield from _containers(client)
        yield from _volumes(client)
        yield from _images(client)
