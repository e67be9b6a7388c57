"""Files as people save them, and units as people type and read them."""

import gzip
import io
import random

import pytest

from stackproof.errors import UsageError
from stackproof.stacks import config_file
from stackproof.system import paths, units
from stackproof.system.text import CHUNK_BYTES, decode, read_text, strip_ansi

CONFIG = '[env]\r\nDATA = "/data/caf\u00e9"\r\n'


def load(tmp_path, data):
    (tmp_path / "c.toml").write_bytes(data)
    return config_file.load(tmp_path / "c.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_value_is_the_same_in_every_encoding(tmp_path, encoding):
    assert load(tmp_path, CONFIG.encode(encoding)).env == {"DATA": "/data/caf\u00e9"}


def test_big_endian_utf16_is_known_by_its_mark(tmp_path):
    assert load(tmp_path, f"\ufeff{CONFIG}".encode("utf-16-be")).env == {"DATA": "/data/caf\u00e9"}


@pytest.mark.parametrize("value", ["\u201eFu\u00df\u201c ist bekannt", "\u00abCAF\u00c9\u00bb", "5\u20ac"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_quotation_marks_beside_accents_are_kept(tmp_path, value, encoding):
    assert load(tmp_path, f'[env]\nNOTE = "{value}"'.encode(encoding)).env == {"NOTE": value}


def odd_texts():
    """Yield short texts that mix scripts, symbols and control characters, alone and inside longer files."""
    scripts = [
        (0x01, 0x0C), (0x20, 0x9F), (0xA1, 0x17F), (0x300, 0x4FF), (0x5D0, 0x6FF), (0x2010, 0x27BF),
        (0x3040, 0x30FF), (0x4E00, 0x9FFF), (0xAC00, 0xD7A3), (0xE000, 0xF8FF), (0x1F300, 0x1F6FF),
    ]  # fmt: skip
    rng = random.Random(0)
    yield from ("", "\u00c3\u00a9", "# coding: cp1252\n\u00e9", "+/v8 \u00e9", "BZh \u00e9")
    for _ in range(200):
        text = "".join(chr(rng.randint(*rng.choice(scripts))) for _ in range(rng.randint(1, 8)))
        yield from (text, f'reason = "{text}"\n', "# a comment\n" * 300 + text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_never_garbled_or_refused(tmp_path, encoding):
    path = tmp_path / "file"
    for text in odd_texts():
        path.write_bytes(text.encode(encoding))
        assert read_text(path, 1 << 20, "") == text
        assert "".join(decode(io.BytesIO(text.encode(encoding)))) == text


def test_a_file_in_another_encoding_is_refused_with_the_fix(tmp_path):
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        load(tmp_path, "# \u3053\u3093\u306b\u3061\u306f\u3002".encode("shift_jis"))


def test_an_accent_after_a_long_ascii_log_is_kept():
    line = "[rank0]: step 17 | loss 2.3141 | lr 3.0e-04 | NCCL INFO Connected all rings\n"
    log = line * (CHUNK_BYTES // len(line) + 1) + "No such file: caf\u00e9"
    assert "".join(decode(io.BytesIO(log.encode()))).endswith("No such file: caf\u00e9")


def test_a_stray_byte_or_a_hole_in_a_log_spoils_nothing_else():
    log = b"caf\xc3\xa9 \xff \0\0\0caf\xc3\xa9"
    assert "".join(decode(io.BytesIO(log))) == "caf\u00e9 \ufffd caf\u00e9"


def test_a_stray_byte_that_changes_no_value_is_harmless(tmp_path):
    assert load(tmp_path, b"# \xff caf\xc3\xa9\ntorch = '2.7.1'").torch == ["2.7.1"]


@pytest.mark.parametrize("ascii_bytes", [CHUNK_BYTES - 1, CHUNK_BYTES + 5])
def test_utf8_that_begins_late_or_is_cut_between_chunks(ascii_bytes):
    text = "x" * ascii_bytes + "\u00e9 and more"
    assert "".join(decode(io.BytesIO(text.encode())))[-12:] == text[-12:]


def test_a_whole_file_may_be_gzipped_and_its_limit_is_on_the_content(tmp_path):
    path = tmp_path / "log.gz"
    path.write_bytes(gzip.compress(b"line\r\n" * 1000))
    assert read_text(path, 6000, "") == "line\n" * 1000
    with pytest.raises(UsageError, match="over the limit"):
        read_text(path, 5999, "")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UsageError, match="Cannot read"):
        read_text(path, 6000, "")


@pytest.mark.parametrize("escape", ["\x1b", "\\u001b", "#033", "^["])
def test_colours_are_stripped_however_they_were_logged(escape):
    assert strip_ansi(f"{escape}[1;31mred{escape}[0m [0] text") == "red [0] text"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), (" 90 S ", 90), ("20m", 1200), ("20 min", 1200), ("1.5h", 5400), ("1h30m", 5400), ("1m 5s", 65)],
)
def test_durations(text, seconds):
    assert units.parse_seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "h", "1h30", "-5", "5ms", "30m1h"])
def test_what_is_no_duration(text):
    with pytest.raises(UsageError, match="not a duration"):
        units.parse_seconds(text)


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [(0.0123, "12.3 ms"), (0.9996, "1 s"), (45, "45 s"), (1200, "20 min"), (9000, "2 h 30 min"), (36000, "10 h")],
)
def test_durations_are_shown_in_a_fitting_unit(seconds, shown):
    assert units.show_seconds(seconds) == shown


def test_the_cache_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.delenv("STACKPROOF_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert paths.cache() == tmp_path / ".cache/stackproof"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert paths.cache() == tmp_path / "other/stackproof"
