"""A copy of a run without host names, user names, addresses and paths."""

import contextlib
import getpass
import hashlib
import ipaddress
import re
from collections.abc import Iterable

from packaging.utils import canonicalize_name

from stackproof.diagnose import failure
from stackproof.judge import traits
from stackproof.publish import host_names
from stackproof.store import Host, Json, Manifest, Record, Run, Trial, fields, parse_record
from stackproof.system.text import strip_ansi
from stackproof_suites.api.registry import all_checks
from stackproof_suites.checks.packages.loading import BUILT_FOR_ANOTHER_STACK
from stackproof_suites.holds import Holds
from stackproof_suites.protocol import Evidence, FailedPart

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


class Scrubber:
    """Replaces what is private. Equal things get equal stand-ins, so that stacks stay apart and trends hold."""

    def __init__(self, host: Host, everything: str, machines: Iterable[str] = ()) -> None:
        self._salt = host.salt
        everything = strip_ansi(everything)
        hosts = {host.name, *host.nodes, *machines, *host_names.named_in(everything)}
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

    def _path(self, match: re.Match[str]) -> str:
        if _SYSTEM_PATH.match(match[0]):
            return match[0]
        kept = _KEPT_TAIL.match(match[0])
        return kept[1] if kept else self._stand_in("path", match[0])

    def _package(self, requirement: str) -> str:
        requirement = re.sub(r"\[.*?\]|\s*@.*", "", requirement)  # its extras and its address may be private too
        name = re.split(r"[=<>~!;( ]", requirement)[0]
        if _PUBLIC_PACKAGE.fullmatch(canonicalize_name(name)) or re.fullmatch(r"package-[0-9a-f]{6}", name):
            return requirement
        return self._stand_in("package", canonicalize_name(name)) + requirement.removeprefix(name)

    def _ipv6(self, match: re.Match[str]) -> str:
        with contextlib.suppress(ValueError):
            ipaddress.IPv6Address(match[0])
            return self._stand_in("address", match[0]) if re.search(r"\d", match[0]) else match[0]
        return match[0]

    def text(self, text: str) -> str:
        text = _STACK_IN_LOG_NAME.sub(r"\1", text)
        text = re.sub("|".join(_ADDRESSES), lambda match: self._stand_in("address", match[0]), strip_ansi(text))
        text = _PIP_SETTING.sub(lambda match: self._package(match[0]), _IPV6.sub(self._ipv6, text))
        text = _PATH.sub(self._path, _SPACED_PATH.sub(self._path, text))
        text = _RELATIVE_PATH.sub(self._path, text)
        return self._known.sub(lambda match: self._names.get(match[0]) or self._stand_in("registry", match[0]), text)

    def field(self, text: str, holds: Holds, variable: str | None) -> str:
        """Scrub one text of a stored document."""
        # A host called "work" must not spoil one of our own words, and a version like 12.4.5.8 is no address.
        if holds in (Holds.NAME, Holds.VARIABLE) or (variable or "").endswith("_VERSION"):
            return text
        return self._package(text) if holds is Holds.PACKAGE else self.text(text)

    def _failed_import(self, part: FailedPart) -> FailedPart:
        """Of a private package's error, keep only its kind. The rest may name the package's modules and symbols."""
        name = self._package(part.name)
        if name == part.name:
            return part
        kind = part.message.partition(":")[0].rpartition(".")[2]
        return part._replace(name=name, message=": ".join([kind, *BUILT_FOR_ANOTHER_STACK.findall(part.message)[:1]]))

    def without_packages(self, trial: Trial) -> Trial:
        """Return a trial of the packages' imports without their names, their notes and their tracebacks."""
        parts = list(map(self._failed_import, trial.failed_parts))
        changes = {
            "shown": list(map(self._package, trial.shown or ())),
            "failed_parts": parts,
            "message": "\n".join(part.text for part in parts) or None,
            "notes": [],
            "evidence": Evidence(),
        }
        return trial.model_copy(update=changes)


def _with_causes(manifest: Manifest, record: Record) -> Record:
    """Some causes are recognised by an address, so they are found while the addresses are still there."""
    if isinstance(record, Trial) and traits.of(manifest, record.check).must_be_ok:
        return record.model_copy(update={"evidence": failure.evidence_with_causes(record)})
    return record


def _scrubber_for(host: Host, documents: Iterable[tuple[type, Json]]) -> Scrubber:
    everything = []
    machines = set()
    for model, document in documents:
        for text, holds in fields.texts(model, document):
            everything.append(text)
            if holds is Holds.MACHINE:
                machines.update(re.split(r"[,@\s]", text))
    return Scrubber(host, "\n".join(everything), machines - {"default"})


def copy_of(run: Run) -> Run:
    """Return the run as it may be shown to strangers."""
    manifest = run.manifest.model_dump(mode="json")
    records = [(type(record), _with_causes(run.manifest, record).model_dump(mode="json")) for record in run.records()]
    scrubber = _scrubber_for(run.manifest.host, [(Manifest, manifest), *records])
    copy = Run(run.folder, Manifest.model_validate(fields.changed(Manifest, manifest, scrubber.field)))
    # The descriptions of stackproof's own checks hold nothing private, though some look like paths.
    copy.manifest.checks |= {name: text for name, text in run.manifest.checks.items() if name in all_checks()}
    for model, record in records:
        scrubbed = parse_record(fields.changed(model, record, scrubber.field))
        if isinstance(scrubbed, Trial) and traits.of(run.manifest, scrubbed.check).imports_packages:
            scrubbed = scrubber.without_packages(scrubbed)
        copy.add(scrubbed)
    return copy
