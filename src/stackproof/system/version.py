"""The version of stackproof itself."""

from importlib import metadata


def installed() -> str:
    return metadata.version("stackproof")
