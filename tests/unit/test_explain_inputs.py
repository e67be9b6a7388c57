"""What `explain` reads, and what it refuses. Every file here is synthetic."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import random
import sys
import tarfile
import zipfile

import pytest

from stackproof.app.explain import read_logs
from stackproof.diagnose import csv_logs, json_logs
from stackproof.errors import UsageError
from stackproof.system.unpack import Walk, zstd
from support.logs import HEALTHY, SHM

LOG = f"{HEALTHY}{SHM}\n".encode()
NOISE = random.Random(0).randbytes(5000)
PNG = b"\x89PNG\r\n\x1a\n" + NOISE


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def encrypted_zip():
    data = bytearray(zipped({"0.log": LOG}))
    data[6] |= 1
    return bytes(data)


PACKERS = {
    "gz": gzip.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "bz2": lambda data: bz2.compress(data, 1),
    "zst": zstd.compress,
    "zip": lambda data: zipped({"logs/": b"", "logs/0.log": data}),
    "stored zip": lambda data: zipped({"0.log": data}, zipfile.ZIP_STORED),
    "tar": lambda data: tarred({"0.log": data}),
    "tar.gz": lambda data: gzip.compress(tarred({"0.log": data})),
    "gz in zip": lambda data: zipped({"0.log.gz": gzip.compress(data)}),
}


@pytest.fixture
def explain(tmp_path, monkeypatch):
    """Writes files and reads paths. Gives the first cause's evidence, and what was said beside it."""
    monkeypatch.chdir(tmp_path)

    def run(files, *paths):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
        said = []
        causes = read_logs(paths or list(files), said.append).reader.causes()
        return [line for cause in causes[:1] for line in cause.evidence], " ".join(said)

    return run


@pytest.mark.parametrize("packing", PACKERS)
def test_a_packed_log_is_read_whatever_its_name_and_on_stdin(explain, monkeypatch, packing):
    data = PACKERS[packing](LOG)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    for path, name in (("job", "job"), ("-", "stdin")):
        (line,), said = explain({"job": data}, path)
        assert (line.startswith(name), line.endswith(f":7: {SHM}"), said) == (True, True, "")


@pytest.mark.parametrize("packing", PACKERS)
def test_a_cut_file_is_read_up_to_the_cut(explain, packing):
    data = PACKERS[packing](LOG + random.Random(0).randbytes(150_000).hex("\n", 40).encode())
    (line,), said = explain({"job": data[: len(data) * 3 // 4]})
    assert (SHM in line, "job (it is cut short)" in said) == (True, True)


@pytest.mark.parametrize("packing", PACKERS)
def test_no_cut_and_no_flipped_byte_gives_a_traceback(tmp_path, packing):
    data = PACKERS[packing](LOG)[:1500]
    for at in range(0, len(data), 7):
        for broken in (data[:at], data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]):
            (tmp_path / "job").write_bytes(broken)
            for member in Walk(str(tmp_path / "job")):
                member.stream.read()


def test_a_folder_is_read_in_the_order_of_its_ranks_and_without_its_binary_files(explain, tmp_path):
    files = {f"run/attempt_0/{rank}/stderr.log": LOG for rank in (10, 2)}
    files |= {"run/attempt_0/2/stdout.log": b"", "run/.git/config": LOG, "run/loss.png": PNG}
    files |= {"run/model.pt": zipped({"model/data.pkl": pickle.dumps({}), "model/version": b"3\n"})}
    (tmp_path / "run").mkdir()
    os.mkfifo(tmp_path / "run" / "pipe")
    (tmp_path / "run" / "loop").symlink_to(tmp_path / "run")
    evidence, said = explain(files, "run")
    assert evidence == [f"run/attempt_0/{rank}/stderr.log:7: {SHM}" for rank in (2, 10)]
    assert (
        said
        == "Skipped run/loss.png (it is a binary file of type png), run/model.pt (it is a binary file of type zip)."
    )


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_archive_is_read_past_a_member_that_is_skipped(explain, pack):
    evidence, said = explain({"job": pack({"weights": NOISE * 50, "0.log": LOG})})
    assert (evidence, said) == ([f"job/0.log:7: {SHM}"], "Skipped job/weights (it is a binary file).")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (NOISE, "it is a binary file. Give"),
        (b"\0\0\x80?" * 1000, "it is a binary file"),
        (bytes(100_000), "no text in job"),
        (gzip.compress(NOISE), "it is a binary file"),
        (PNG, "type png"),
        (b"7z\xbc\xaf\x27\x1c" + NOISE, "type 7z"),
        (b'\0\0\1\0\0\0\0\0{"a":' + LOG, "safetensors"),
        (encrypted_zip(), "it is encrypted. Unpack"),
        (zipped({"0.log": LOG}, zipfile.ZIP_LZMA), "rare kind of zip"),
        (zipped({"loss.png": PNG}), "it holds no log, only job/loss.png"),
        (bz2.compress(LOG)[:100], "it is cut short"),
        (b"\x1f\x8b\x08" + NOISE, "it is damaged|it is cut short"),
        (b"", "no text in job"),
        (b" \n\n", "no text in job"),
        (gzip.compress(b""), "no text in job"),
        (b'{"events": [], "nextForwardToken": "f/1"}', "no text in job"),
        (pickle.dumps([1]), "Cannot read job"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_log_is_refused_by_name(explain, content, words):
    with pytest.raises(UsageError, match=words) as refusal:
        explain({"job": content})
    assert "job" in str(refusal.value)


def test_an_empty_file_is_borne_beside_a_log_but_not_an_empty_folder_or_a_missing_file(explain, tmp_path):
    assert explain({"out": LOG, "err": b""}) == ([f"out:7: {SHM}"], "There is no text in err.")
    (tmp_path / "run").mkdir()
    with pytest.raises(UsageError, match="run: it holds no log"):
        explain({}, "out", "run")
    with pytest.raises(UsageError, match="absent: No such file"):
        explain({}, "out", "absent")


@pytest.mark.parametrize(
    "content",
    [
        LOG.decode().encode("utf-16"),
        LOG.decode().encode("utf-16-le"),
        bytes(200_001) + LOG,
        NOISE[:500] + b"\n" + LOG,
        b"BM25 index built\n" + LOG,
    ],
    ids=["utf-16", "no mark", "hole", "bad bytes", "like a bitmap"],
)
def test_an_odd_log_is_not_taken_for_a_binary_file(explain, content):
    assert SHM in explain({"job": content})[0][0]


LINES = LOG.decode().splitlines()
EVENTS = [{"timestamp": 1, "message": line, "ingestionTime": 2} for line in LINES]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_docker(parts):
    return as_lines({"log": part, "stream": "stderr", "time": "2026-01-01T00:00:00Z"} for part in parts)


@pytest.mark.parametrize(
    "content",
    [
        as_docker(f"{line}\n" for line in LINES),
        as_docker([HEALTHY, SHM[:60], f"{SHM[60:]}\n"]),
        as_lines(EVENTS),
        as_lines({"@timestamp": 1, "@message": json.dumps({"log": line, "kubernetes": {}})} for line in LINES),
        json.dumps({"events": EVENTS, "nextForwardToken": "f/1"}, indent=4),
        json.dumps({"events": EVENTS[:3]}) + json.dumps({"events": EVENTS[3:]})[:-5],
        json.dumps(EVENTS),
    ],
    ids=["docker", "split line", "cloudwatch", "both", "document", "pages, cut", "array"],
)
def test_json_gives_the_lines_that_the_job_printed(explain, content):
    assert explain({"job": content.encode()}) == ([f"job:7: {SHM}"], "")
    chunks = [content[:200], *(content[at : at + 7] for at in range(200, len(content), 7))]
    assert "".join(json_logs.unwrapped(iter(chunks))) == LOG.decode()


def test_a_programs_own_json_and_other_lines_stay_as_they_are():
    content = as_lines([{"message": "failed", "error": SHM}, {"log": 1}]) + '{"log": "cut\nplain\n'
    assert "".join(json_logs.unwrapped(iter([content]))) == content


LOOKUP = "[W] [c10d] The IPv6 network addresses of (a, 29500) cannot be retrieved (gai error: -2 - Name not known)."


def as_csv(header, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        as_docker([f"{LOOKUP}\n"] * 6),
        as_lines([{"timestamp": 1, "message": LOOKUP, "ingestionTime": 2}] * 6),
        as_csv(["timestamp", "message"], [[1, LOOKUP]] * 6),
        "\ufeff" + as_csv(["@timestamp", "@message", "@logStream"], [[1, f'said "a"\n{LOOKUP}', "job/0"]] * 6),
        as_csv(["time, UTC", "message"], [[1, LOOKUP]] * 6),
        as_csv(["Time", "Line", "id"], [[1, json.dumps({"log": LOOKUP}), 2]] * 6, delimiter=";"),
        f"2026-01-01T00:00:00.1Z stderr P {LOOKUP[:30]}\n2026-01-01T00:00:00.2Z stderr F {LOOKUP[30:]}\n" * 6,
    ],
    ids=[
        "docker",
        "cloudwatch",
        "csv",
        "csv with more columns",
        "csv with a quoted title",
        "json in csv",
        "kubernetes",
    ],
)
def test_a_sign_at_the_end_of_a_log_shows_in_every_wrapping(tmp_path, content):
    (tmp_path / "log").write_bytes(content.encode())
    (cause,) = read_logs([str(tmp_path / "log")], print).reader.causes()
    assert (cause.id, cause.definite) == ("hostname-unresolvable", True)


def test_csv_is_read_however_it_is_cut_and_a_line_that_is_none_stays():
    content = as_csv(["time", "message"], [[1, 'a "b",\nc'], [2, "d"]]) + "plain\n"
    chunks = [content[:20], *(content[at : at + 3] for at in range(20, len(content), 3))]
    assert "".join(csv_logs.unwrapped(iter(chunks))) == '\na "b",\nc\nd\nplain\n'
