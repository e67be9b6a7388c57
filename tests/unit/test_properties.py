"""Seeded property tests of the parsers: what is well formed means what it says, and the rest is refused in words."""

import io
import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stackproof import store
from stackproof.diagnose import nccl_log
from stackproof.diagnose.logs import Reader
from stackproof.errors import UsageError
from stackproof.nccl_tests import importer
from stackproof.stacks import config_file, spec
from stackproof_suites.system import events
from support.harness import ROOT

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
spaces = st.sampled_from(["", " ", "\t "])
versions = st.tuples(st.integers(1, 3), st.integers(0, 30), st.integers(0, 9)).map(
    lambda parts: ".".join(map(str, parts))
)
CAUSE = "NCCL WARN Error: failed to extend /dev/shm/nccl-x"


def pieced(*pieces):
    return st.lists(st.one_of(st.sampled_from(pieces), st.text(max_size=3)), max_size=12).map("".join)


def damaged(path):
    """A real sample with some stretches replaced."""

    def apply(edits):
        data = path.read_bytes()
        for place, length, new in edits:
            data = data[: place % len(data)] + new + data[place % len(data) + length :]
        return data

    bits = st.one_of(
        st.binary(max_size=4), st.sampled_from([b"nan", b"inf", b"-1", b"0", b"1e999", b"null", b"[]", b"\n"])
    )
    return st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 12), bits), max_size=4).map(apply)


@seeded
@given(
    versions,
    st.sampled_from(["{}", "v{}", "V{}"]),
    st.sampled_from(["+cu124", "+CU124", ",cuda=12.4", ",CUDA = cu124", ", cuda=v12.4.1"]),
    spaces,
    st.sampled_from(["torch", "Torch"]),
)
def test_a_stack_means_the_same_however_it_is_spelt(version, form, cuda, space, key):
    stack = spec.parse(f"{space}{key}{space}={space}{form.format(version)}{cuda}{space}")
    assert (stack.torch, stack.cuda) == (version, "12.4")


@seeded
@given(st.sampled_from(["ngc", "NGC"]), spaces, st.sampled_from(["", "-py3", "-PY3"]))
def test_so_does_an_ngc_tag(form, space, suffix):
    assert spec.parse(f"{space}{form}:{space}25.06{suffix}{space}").ref == "nvcr.io/nvidia/pytorch:25.06-py3"


@seeded
@given(
    pieced("torch", "=", ",", "2.5", "+cu", "ngc:", "image:", "python:", "env.", "name=", "cuda", "nccl", ".sif", "1")
)
def test_any_stack_is_read_or_refused_and_what_is_stored_reads_the_same(text):
    try:
        stack = spec.parse(text)
    except UsageError:
        return
    again = spec.parse(stack.spec)
    assert (again.kind, again.ref, again.torch, again.cuda, again.nccl) == (
        stack.kind,
        stack.ref,
        stack.torch,
        stack.cuda,
        stack.nccl,
    )


@seeded
@given(
    st.integers(0, 40),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["torch", "TORCH"]),
)
def test_a_number_in_a_config_keeps_its_spelling(tmp_path, minor, encoding, newline, key):
    (tmp_path / "c.toml").write_bytes(f"# caf\u00e9{newline}{key} = [2.{minor}]{newline}".encode(encoding))
    assert config_file.load(tmp_path / "c.toml").torch == [f"2.{minor}"]


@seeded
@given(
    st.one_of(
        damaged(ROOT / "images/matrix.toml"),
        pieced("torch", " = ", "[", "]", '"', "2.5", "\n", "[env]", "[[accept]]", "{", "}", "true").map(
            lambda text: text.encode(errors="replace")
        ),
    )
)
def test_any_config_is_read_or_refused_with_its_line(tmp_path, data):
    (tmp_path / "c.toml").write_bytes(data)
    try:
        config_file.load(tmp_path / "c.toml")
    except UsageError as error:
        assert "line " in str(error) or "end of document" in str(error)


@seeded
@given(st.lists(st.text(), max_size=8), st.lists(st.integers(0, 600), max_size=8))
def test_events_arrive_whole_however_the_writes_are_cut(tmp_path, texts, cuts):
    data, path = b"".join(events.encode("note", text=text) for text in texts), tmp_path / "events"
    path.write_bytes(b"")
    history = events.History(str(path))
    for cut in [*sorted(cuts), len(data)]:
        path.write_bytes(data[:cut])
        history.update()
    assert [event["text"] for event in history.said("note")] == texts


@seeded
@given(
    st.binary(max_size=200),
    st.binary(max_size=200),
    st.integers(5, 60),
    st.sampled_from(["", "[1,3]<stderr>:", "12: "]),
)
def test_a_cause_is_found_among_any_bytes(before, after, width, prefix):
    wrapped = "".join(f"\n{prefix}{CAUSE[at : at + width]}" for at in range(0, len(CAUSE), width))
    reader = Reader()
    reader.read(io.BytesIO(b"plain text to begin with\n" * 20 + before + wrapped.encode() + b"\n" + after))
    assert reader.causes()[0].id == "shm-too-small"


@seeded
@given(st.binary(max_size=200), st.binary(max_size=200))
def test_nccls_transport_is_found_among_any_bytes(before, after):
    line = b"\nh:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM\n"
    assert nccl_log.choices((before + line + after).decode(errors="replace")).transports == ["P2P/CUMEM"]


@seeded
@given(st.one_of(*(damaged(ROOT / "tests/data" / name) for name in ("synthetic-2022.log", "synthetic.json"))))
def test_any_nccl_tests_log_is_imported_or_refused(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    try:
        manifest, records = importer.read([tmp_path / "log"], None, None)
    except UsageError as error:
        assert str(tmp_path / "log") in str(error)
        return
    assert {record.check for record in records if record.kind == "trial"} == set(manifest.checks) != set()
    for record in records:
        stored = json.dumps(record.model_dump(), allow_nan=False)
        assert store.parse_record(json.loads(stored)) == record
