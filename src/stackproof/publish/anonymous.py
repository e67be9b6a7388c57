"""A copy of a run without host names, user names, addresses and paths."""

import contextlib
import getpass
import hashlib
import ipaddress
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from packaging.utils import canonicalize_name

from stackproof.diagnose import failure
from stackproof.diagnose.logs import causes_in
from stackproof.judge import traits
from stackproof.publish import host_names
from stackproof.store import Host, Json, Manifest, Record, Run, Trial, parse_record
from stackproof.system.text import strip_ansi
from stackproof_suites.api.registry import all_checks
from stackproof_suites.protocol import Outcome, to_json

# Our own words and version numbers, which a host called "work" or a version like 12.4.5.8 must not spoil.
_OURS = re.compile(
    "kind|check|outcome|phase|state|device|mode|dtype|launcher|id|side|cures|source|api|status|started|op|marks"
    "|confidence|verdict|cause|profile|runtime|optional|traits|title|noun|compared|torch|cuda|nccl_built|nccl_loaded|driver"
    "|transports|versions|expires|collective|libraries|stackproof_version|.*_VERSION"
)
_PLACE_FLAGS = ("--hosts", "--context", "--namespace", "--registry", "--pods")
_USERS = re.compile(r"/(?:home|[Uu]sers)/([\w.-]+)")
_SYSTEM_PATH = re.compile(r"/(?:dev/(?:shm|infiniband|nvidia)|etc/(?:nccl\.conf|hosts)|sys/)")
_PATH = re.compile(
    r"(?:(?<![\w./+~>\]-])(?:~|\.\.?)?|(?<=file://))/[^\s/\"'`,:;()\[\]<>|*]+(?:/[^\s\"'`,:;()\[\]<>|*]*)?"
)
# What follows a space belongs to a path if it goes on with a slash, as in /data/Acme Merger/client list/train.bin.
_PART = r"[^\s/\"'`,:;()\[\]<>|*=]"
_SPACED_PATH = re.compile(rf"(?<![\w./+~>\]-])~?(?:/{_PART}++)++(?:(?: {_PART}++){{1,2}}(?:/{_PART}++)++)++")
# A relative path is known by its file's ending, or by having three parts. A check's name has neither.
_RELATIVE_PATH = re.compile(
    r"(?<![\w./+~>:\]-])(?!(?:torch|horovod|stackproof_suites|nvcr\.io|results|reports|logs)/)(?=[\w.-]{0,200}[a-z])"
    r"[\w.-]++(?:(?:/[\w.-]++){2,}+|/[\w-]++(?:\.[a-z]\w{0,11}+)++)(?![\w/:@])"
)
# Of a stack's packages only these are named, since any other may be the team's own.
_PUBLIC_PACKAGE = re.compile(
    r"torch(?:vision|audio)?|(?:pytorch-)?triton|numpy|horovod|nvidia-(?:cu|nccl|nv)[a-z0-9-]*|cuda-(?:bindings|toolkit)"
)
_PIP_SETTING = re.compile(r"(?<=pip=)[^,\s'\"]+")
_KEPT_TAIL = re.compile(r"(?:.*/(?=(?:torch|horovod|stackproof_suites)/.*\.py$)|.*/(?=lib[^/]*\.so[.\d]*$))(.*)")
_ADDRESSES = (
    r"\b(?!file:)[a-z][a-z0-9+]*://[^\s\"'<>)]+",
    r"(?<![\w.+-])[\w.+-]++@[A-Za-z][\w-]*(?:\.[\w-]+)+",
    r"\b(?:[0-9a-f]{2}:){5}[0-9a-f]{2}\b",
    r"GPU-[0-9a-f]{8}-[0-9a-f-]+",
    r"(?<![\w.])(?<!==)(?:\d{1,3}\.){3}\d{1,3}(?!\.?\d)",
    r"\b(?!nvcr\.io\b)(?:[a-z0-9-]+\.)+(?:com|net|org|edu|gov|io|ai|dev|cloud|internal|local|lan|corp"
    r"|example|[a-z]{2}(?=[:/]\w))\b(?![.(])(?<!\.py)(?<!\.cc)(?<!\.cu)(?<!\.so)",
)
# A line that is quoted from one of the run's logs. The file is named after its stack, which may be a path.
_STACK_IN_LOG_NAME = re.compile(r"(?m)^(\d+)-[A-Za-z0-9.-]+(?=\.[\w-]+\.log:\d)")
_IPV6 = re.compile(r"(?<![\w:])[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]*(?:%\w+)?(?![\w:])")
_REGISTRY = re.compile(r"(?<=image:)(?!nvcr\.io/)[\w.:-]+(?:/[\w.-]+)*(?=/)")


def _strings(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict):
        yield from _strings(list(data.values()))
    elif isinstance(data, list):
        for item in data:
            yield from _strings(item)


class Scrubber:
    """Replaces what is private. Equal things get equal stand-ins, so that stacks stay apart and trends hold."""

    def __init__(self, host: Host, everything: str, places: Iterable[str] = ()) -> None:
        self._salt = host.salt
        everything = strip_ansi(everything)
        hosts = {host.name, *host.nodes, *places, *host_names.named_in(everything)}
        users = {host.user, *_USERS.findall(everything)}
        with contextlib.suppress(OSError, KeyError):
            users.add(getpass.getuser())
        self._names = {name: "user" for name in users if name}
        for name in filter(None, hosts):
            self._names |= dict.fromkeys((name, name.partition(".")[0]), self._stand_in("host", name.partition(".")[0]))
        words = [*self._names, *_REGISTRY.findall(everything)]
        self._known = re.compile(
            r"(?<![A-Za-z0-9])(?:{})(?![A-Za-z0-9])".format(
                "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
            )
        )

    def _stand_in(self, kind: str, text: str) -> str:
        return f"{kind}-{hashlib.sha256((self._salt + text).encode(errors='replace')).hexdigest()[:6]}"

    def _path(self, found: re.Match[str]) -> str:
        if _SYSTEM_PATH.match(found[0]):
            return found[0]
        kept = _KEPT_TAIL.match(found[0])
        return kept[1] if kept else self._stand_in("path", found[0])

    def _package(self, requirement: str) -> str:
        name = re.split(r"[=<>~!]", requirement)[0]
        if _PUBLIC_PACKAGE.fullmatch(canonicalize_name(name)) or re.fullmatch(r"package-[0-9a-f]{6}", name):
            return requirement
        return self._stand_in("package", canonicalize_name(name)) + requirement.removeprefix(name)

    def _ipv6(self, found: re.Match[str]) -> str:
        with contextlib.suppress(ValueError):
            ipaddress.IPv6Address(found[0])
            return self._stand_in("address", found[0]) if re.search(r"\d", found[0]) else found[0]
        return found[0]

    def text(self, text: str) -> str:
        text = _STACK_IN_LOG_NAME.sub(r"\1", text)
        text = re.sub("|".join(_ADDRESSES), lambda found: self._stand_in("address", found[0]), strip_ansi(text))
        text = _PIP_SETTING.sub(lambda found: self._package(found[0]), _IPV6.sub(self._ipv6, text))
        text = _PATH.sub(self._path, _SPACED_PATH.sub(self._path, text))
        text = _RELATIVE_PATH.sub(self._path, text)
        return self._known.sub(lambda found: self._names.get(found[0]) or self._stand_in("registry", found[0]), text)

    def data(self, data: Any, key: str = "") -> Any:
        # A run's source is a word, but that of its evidence is the user's own lines.
        if _OURS.fullmatch(key) and not (key == "source" and isinstance(data, list)):
            return data
        if key in ("packages", "torch_packages"):
            return [self._package(each) for each in data]
        if key == "checks":  # their names are ours, or else are needed, and the team describes its own
            return {name: text if name in all_checks() else self.text(text) for name, text in data.items()}
        if isinstance(data, dict):
            return {
                self.text(k) if key in ("left_out", "nodes") else k: self.data(value, k) for k, value in data.items()
            }
        if isinstance(data, list | tuple):
            return [self.data(item) for item in data]
        return self.text(data) if isinstance(data, str) else data


def _dumped(manifest: Manifest, record: Record) -> Json:
    document = record.model_dump(mode="json")
    if isinstance(record, Trial) and record.outcome != Outcome.OK and traits.of(manifest, record.check).must_be_ok:
        # Some causes turn on an address, so they are found while it is still there.
        found = [cause.as_log_cause() for cause in causes_in(failure.logs_of(record))]
        document["evidence"]["log_causes"] = to_json([*record.evidence.log_causes, *found])
    return document


def _places(manifest: Manifest) -> list[str]:
    """The names by which the run was told where other machines are, and who logs in there."""
    cluster = manifest.config.get("kubernetes", {})
    given = [value for flag, value in itertools.pairwise(manifest.options) if flag in _PLACE_FLAGS]
    given += [cluster.get(key) or "" for key in ("context", "namespace", "registry")]
    return [name for value in given for name in re.split(r"[,@\s]", value) if name != "default"]


def copy_of(run: Run) -> Run:
    """The run as it may be shown to strangers."""
    manifest = run.manifest.model_dump(mode="json")
    records = [_dumped(run.manifest, record) for record in run.records()]
    scrubber = Scrubber(run.manifest.host, "\n".join(_strings([manifest, records])), _places(run.manifest))
    copy = Run(run.folder, Manifest.model_validate(scrubber.data(manifest)))
    for record in records:
        copy.add(parse_record(scrubber.data(record)))
    return copy
