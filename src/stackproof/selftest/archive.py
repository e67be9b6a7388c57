"""One file with all that the self-test saw, without secrets, host names, users, addresses, paths or serial numbers."""

import io
import json
import re
import tarfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stackproof import store
from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.publish import anonymous, site
from stackproof.run.manifest import describe_host
from stackproof.selftest.commands import OUTPUT
from stackproof.store.run import stored_runs
from stackproof.system import interrupts
from stackproof.system.redact import Redactor

ROOT = "stackproof-selftest"
_QUESTIONS = {
    "all": ("-q",),
    "links": ("topo", "-m"),
    "gpus": ("--query-gpu=index,uuid,name,driver_version,memory.total,memory.used", "--format=csv,noheader,nounits"),
}
_IDENTIFIES_A_CARD = re.compile(r"(?im)^(.*(?:serial|uuid|guid|\bpdi\b|board id)[^:\n]*: ).*$")


def _nvidia_smi_files() -> Iterator[tuple[str, str]]:
    for name, arguments in _QUESTIONS.items():
        try:
            text = nvidia.smi(*arguments)
        except nvidia.SmiError as error:
            text = str(error)
        yield f"nvidia-smi/{name}.txt", _IDENTIFIES_A_CARD.sub(r"\1removed", text)


def _run_files(folder: Path) -> dict[str, str]:
    """Return the files of an anonymous copy of a run, which `report` can open, and its report."""
    run = store.load(folder)
    copy = anonymous.copy_of(run)
    lines = []
    for record in copy.records():
        document = {"kind": record.kind} | record.model_dump(mode="json", exclude_defaults=True)
        lines.append(json.dumps(document) + "\n")
    return {
        "run.json": copy.manifest.model_dump_json(indent=1),
        "records.jsonl": "".join(lines),
        "index.html": site.page(run, redact=True, with_output=True).files["index.html"],
    }


class Archive:
    def __init__(self, path: Path, gpus: Sequence[Gpu], redactor: Redactor) -> None:
        self.path = path
        self._host = describe_host(gpus)
        self._redactor = redactor
        self._texts = dict(_nvidia_smi_files())  # redacted only when written, once every name in them is known
        self._runs: dict[str, str] = {}  # redacted already

    def add_step(self, folder: Path) -> None:
        for path in (folder / OUTPUT, *folder.glob("doctor.json")):
            self._texts[f"{folder.name}/{path.name}"] = path.read_text(encoding="utf-8", errors="replace")
        for run in stored_runs(folder / "results"):
            place = f"{folder.name}/{run.name}"
            self._runs |= {f"{place}/{name}": text for name, text in _run_files(run).items()}
            # A log's name has that of its stack, which may be a path.
            for log in (run / "logs").iterdir():
                self._texts[f"{place}/logs/{log.name.split('.')[-2]}.log"] = log.read_text(encoding="utf-8")

    def write(self, verdict: str) -> None:
        """Replace the file as a whole, so that a kill leaves the previous archive."""
        texts = {"steps.txt": verdict, **self._texts}
        scrubber = anonymous.Scrubber(self._host, "\n".join(texts.values()))
        files = {name: scrubber.text(self._redactor.text(text)) for name, text in texts.items()} | self._runs
        part = self.path.with_name(f".{self.path.name}.part")
        with interrupts.deferred():
            with part.open("wb") as stream, tarfile.open(ROOT, "w:gz", stream) as archive:
                for name, text in files.items():
                    data = text.encode(errors="replace")
                    entry = tarfile.TarInfo(f"{ROOT}/{name}")
                    entry.size, entry.mtime = len(data), int(time.time())
                    archive.addfile(entry, io.BytesIO(data))
            part.replace(self.path)
