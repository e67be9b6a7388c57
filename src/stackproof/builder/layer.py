"""One step of installing a stack."""

import hashlib
import json
from dataclasses import dataclass

from stackproof.builder.requirements import Requirements
from stackproof.stacks.catalog import PYPI


@dataclass(frozen=True)
class Layer:
    python: str
    arguments: tuple[str, ...] = ()  # for `uv pip install`; never a URL, which could hold a login
    index: str = PYPI
    requirements: Requirements | None = None
    nccl: str | None = None  # to put in place of the library that an image's torch loads

    def digest(self, *context: str) -> str:
        """Name the layer by its content and by what it lies on."""
        content: list[object] = [self.python, self.arguments, self.index, context]
        if self.requirements or self.nccl:
            content += [self.requirements and self.requirements.identity(), self.nccl]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
