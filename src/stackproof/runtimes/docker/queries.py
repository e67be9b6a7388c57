"""What the doctor asks the Docker engine. An engine that does not answer gives empty answers."""

import contextlib

import docker

from stackproof.runtimes.docker import images

LIMIT_S = 5
Engine = docker.DockerClient | None


def connect() -> Engine:
    with contextlib.suppress(*images.ENGINE_ERRORS):
        client = docker.from_env(timeout=LIMIT_S)
        client.ping()
        return client
    return None


def info(engine: Engine) -> dict[str, object]:
    with contextlib.suppress(*images.ENGINE_ERRORS):
        return dict(engine.info()) if engine else {}
    return {}


def image_environment(engine: Engine, ref: str) -> dict[str, str]:
    """The variables of an image that has been pulled."""
    with contextlib.suppress(*images.ENGINE_ERRORS):
        image = engine and images.find(engine, ref)
        if image:
            return images.environment(image)
    return {}
