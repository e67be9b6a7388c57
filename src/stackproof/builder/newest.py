"""Asks the index for today's releases of a stack's unpinned packages. A new one makes a new stack."""

import functools
import hashlib
import re
import sys

from packaging.requirements import InvalidRequirement, Requirement

from stackproof.builder import indexes
from stackproof.builder.layer import Layer
from stackproof.builder.requirements import CONSTRAINTS, WANTED, Requirements
from stackproof.system import paths
from stackproof.system.files import write_text

_IMPATIENT = {"UV_HTTP_RETRIES": "0", "UV_HTTP_TIMEOUT": "10"}


def _requirements(lines: list[str]) -> list[Requirement]:
    """Parse the lines that name a package in an index, and skip options, archives and addresses."""
    parsed = []
    for line in lines:
        try:
            parsed.append(Requirement(line.partition(" --")[0]))
        except InvalidRequirement:
            continue
    return [requirement for requirement in parsed if not requirement.url]


def _is_pinned(requirement: Requirement) -> bool:
    return any(clause.operator in ("==", "===") and "*" not in clause.version for clause in requirement.specifier)


@functools.cache
def _ask(question: str, env: frozenset[tuple[str, str]]) -> list[str]:
    """Resolve these requirements, once in a run.

    If the index does not answer, its last answer holds, so that the stack is not built again.
    """
    command = ("pip", "compile", "--no-deps", "--universal", "--refresh", "--python", sys.executable, "-")
    done = indexes.run_uv(*command, env=dict(env) | _IMPATIENT, stdin=question)
    kept = paths.cache() / "newest" / hashlib.sha256(question.encode()).hexdigest()[:16]
    if not done.returncode:
        write_text(kept, "\n".join(re.findall(r"(?m)^[\w.-]+==\S+", done.stdout)))
    return kept.read_text(encoding="utf-8").split() if kept.exists() else []


def releases(wanted: Requirements) -> list[str]:
    lines = [*wanted.public[WANTED], *wanted.private[WANTED]]
    pinned = {package.name for package in _requirements([*lines, *wanted.public[CONSTRAINTS]]) if _is_pinned(package)}
    unpinned = [str(package) for package in _requirements(lines) if package.name not in pinned]
    if not unpinned:
        return []
    options = [line for line in lines if line.startswith("-") and not line.startswith(("-e", "--editable"))]
    env = indexes.for_layer(Layer("", requirements=wanted), None)
    return _ask("\n".join([*options, *unpinned]), frozenset(env.items()))
