"""Gets one image onto every host: it is there already, or the host pulls it, or this host's Docker sends it once."""

import contextlib
import hashlib
import json
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import docker
from docker.models.images import Image

from stackproof.errors import Halted, HarnessFault
from stackproof.runtimes.docker import delivery
from stackproof.runtimes.docker import images as local_images
from stackproof.runtimes.interface import Log
from stackproof.runtimes.ssh.host import Failed, last_words, on_each
from stackproof.runtimes.ssh.survey import HostFacts
from stackproof.store import Json
from stackproof.system import debug, paths


class OnHost(NamedTuple):
    id: str  # in that host's engine
    content: str


def content_of(inspected: Json) -> str:
    """Return a hash of what an image is. Its id will not do, since engines differ in what they hash for that."""
    settings = inspected.get("Config") or {}
    parts = [inspected["RootFS"].get("Layers"), *(settings.get(key) or None for key in ("Env", "Entrypoint", "User"))]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _engine(facts: HostFacts, *arguments: str) -> str:
    return shlex.join([str(facts.engine), *arguments])


def find(facts: HostFacts, ref: str) -> OnHost | None:
    try:
        (inspected,) = json.loads(facts.host.run(_engine(facts, "image", "inspect", ref)))
    except Failed:
        return None
    return OnHost(inspected["Id"], content_of(inspected))


def remove(facts: HostFacts, ref: str) -> None:
    facts.host.run(_engine(facts, "image", "rm", ref))


def _failure(facts: HostFacts, what: str, output: str) -> Exception:
    if "no space left on device" in output.lower():
        return Halted(f"The disk of {facts.host.name} is full: {output}")
    return HarnessFault(f"{what} on {facts.host.name}: {output}")


class Delivery:
    def __init__(self, client: docker.DockerClient | None, hosts: Sequence[HostFacts], ref: str, log: Log) -> None:
        """`client` is this host's Docker. An image that it has under `ref` is the one that is meant."""
        self.made: list[tuple[HostFacts, str]] = []  # the names that the hosts did not have before
        self._client = client
        self._hosts = hosts
        self._ref = ref
        self._log = log
        self._archive: Path | None = None
        self._exporting = threading.Lock()
        self._cleanup = contextlib.ExitStack()

    def _pull(self, facts: HostFacts, ref: str) -> OnHost | None:
        self._log(f"{facts.host.name} pulls {ref}")
        facts.host.run(_engine(facts, "pull", "--quiet", ref), limit_s=None)
        self.made.append((facts, ref))
        return find(facts, ref)

    def _exported(self, image: Image) -> Path:
        """Export the image once for all hosts, as Docker first copies the whole image for each export."""
        assert self._client
        with self._exporting:
            if not self._archive:
                self._log(f"exporting {self._ref}")
                paths.cache().mkdir(parents=True, exist_ok=True)
                # It has no name, so it goes however this process ends.
                out = self._cleanup.enter_context(tempfile.TemporaryFile(dir=paths.cache()))  # noqa: SIM115
                delivery.export(self._client, [str(image.id)], out)
                self._archive = Path(f"/proc/self/fd/{out.fileno()}")
            return self._archive

    def _send(self, facts: HostFacts, image: Image, tag: str) -> OnHost | None:
        archive = self._exported(image)
        self._log(f"sending {self._ref} to {facts.host.name}")
        command = facts.host.command([str(facts.engine), "load", "--quiet"])
        debug.command(command)
        with archive.open("rb") as source:
            process = subprocess.run(command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = process.stdout.decode(errors="replace")
        if process.returncode:
            raise _failure(facts, f"{self._ref} could not be loaded", last_words(output))
        # It comes without a name, so that none of the host's own tags moves. Each engine ends by saying its id.
        facts.host.run(_engine(facts, "tag", output.split()[-1], tag))
        self.made.append((facts, tag))
        return find(facts, tag)

    def _from_here(self, facts: HostFacts, image: Image) -> OnHost:
        content = content_of(image.attrs)
        tag = f"{local_images.REPOSITORY}:sent-{content[:16]}"
        # By its digest alone, since a registry may have another image under the same name.
        digests = image.attrs.get("RepoDigests") or []
        for ref in (self._ref, tag, *digests[:1]):
            on_host = find(facts, ref)
            if not on_host and ref in digests:
                with contextlib.suppress(Failed):
                    on_host = self._pull(facts, ref)
            if on_host and on_host.content == content:
                return on_host
        try:
            on_host = self._send(facts, image, tag)
        except Failed as error:
            raise _failure(facts, f"{self._ref} could not be tagged", str(error)) from None
        except local_images.ENGINE_ERRORS as error:
            raise HarnessFault(f"the Docker engine failed: {local_images.explain(error)}") from None
        except OSError as error:
            raise HarnessFault(f"{self._ref} cannot be exported to {paths.cache()}: {error.strerror}") from None
        if not on_host:
            raise _failure(facts, f"{self._ref} was sent", "its engine does not list it")
        return on_host

    def _from_registry(self, facts: HostFacts) -> OnHost | str:
        """Return the image on the host, pulled if need be, or else the reason why it cannot be pulled."""
        try:
            return find(facts, self._ref) or self._pull(facts, self._ref) or "its engine does not list it"
        except Failed as error:
            return str(error)

    def run(self) -> list[OnHost]:
        """Deliver the image, and return it as each host has it."""
        image = None
        with contextlib.suppress(*local_images.ENGINE_ERRORS):
            image = local_images.find(self._client, self._ref) if self._client else None
        if image:
            with self._cleanup:
                return on_each(self._hosts, lambda facts: self._from_here(facts, image))
        answers = on_each(self._hosts, self._from_registry)
        delivered = [answer for answer in answers if isinstance(answer, OnHost)]
        for facts, answer in zip(self._hosts, answers, strict=True):
            if isinstance(answer, str):
                failure = _failure(facts, f"{self._ref} cannot be pulled", answer)
                # The name may be wrong only if no host could pull the image.
                if delivered or isinstance(failure, Halted):
                    raise failure
                raise local_images.pull_failure(self._ref, answer)
            if answer.content != delivered[0].content:
                first = self._hosts[0].host.name
                raise HarnessFault(f"{first} and {facts.host.name} have different images as {self._ref}. Pull it again")
        return delivered
