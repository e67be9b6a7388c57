"""Input past a stated limit is refused, before it can take the time or the memory that it asks for."""

import gzip
import tarfile

import pytest

from stackproof.app import parse
from stackproof.errors import UsageError
from stackproof.options.commands import MatrixOptions
from stackproof.system import units, unpack


@pytest.mark.parametrize(
    ("read", "given"),
    [
        (parse.sizes, "9" * 400),
        (parse.sizes, "8:99999999999999999999T"),
        (units.parse_seconds, "9" * 400),
        (units.parse_seconds, "9000h"),
        (MatrixOptions.from_values, {"trials": 10**11}),
        (MatrixOptions.from_values, {"rounds": 10**11}),
    ],
)
def test_a_number_that_is_too_large(read, given):
    with pytest.raises(UsageError, match="over the limit"):
        read(given)


def walked(path):
    walk = unpack.Walk(str(path), largest_hole=1 << 20)
    return [member.stream.read().lstrip(b"\0") for member in walk], [problem.reason for problem in walk.problems]


def test_a_hole_is_passed_over_up_to_its_limit(tmp_path):
    (tmp_path / "rotated.gz").write_bytes(gzip.compress(bytes(1 << 19) + b"a line"))
    (tmp_path / "zeros.gz").write_bytes(gzip.compress(bytes(1 << 22)))
    assert walked(tmp_path / "rotated.gz") == ([b"a line"], [])
    assert walked(tmp_path / "zeros.gz") == ([], ["it begins with over 1 MiB of NUL bytes"])


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_a_tar_header_that_claims_gigabytes(tmp_path, kind):
    header = tarfile.TarInfo("././@LongLink")
    header.type, header.size = kind, 4000 << 20
    (tmp_path / "long.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT) + b"a" * 4096)
    assert walked(tmp_path / "long.tar") == ([], ["it has a header of over 1 MiB"])
