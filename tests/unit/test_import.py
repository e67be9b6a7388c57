"""Reading nccl-tests output in every layout."""

import re

import pytest

from stackproof.errors import UsageError
from stackproof.nccl_tests import importer
from stackproof.store import Trial
from support.harness import ROOT

LOG = (ROOT / "tests/data/synthetic-2022.log").read_text()
JSON = (ROOT / "tests/data/synthetic.json").read_text()
FIGURES = [(1024, 10.24, 0.1, 0.15), (32768, 16.38, 2.0, 3.0), (1048576, 26.21, 40.0, 60.0)]


@pytest.fixture
def read(tmp_path):
    def read(text, collective=None, ranks=None):
        (tmp_path / "log").write_bytes(text.encode())
        return [r for r in importer.read([tmp_path / "log"], collective, ranks)[1] if isinstance(r, Trial)]

    return read


def figures(rows):
    return [(row["bytes"], row["time_us"], row["algbw_gb_s"], row["busbw_gb_s"]) for row in rows]


def each_line(change):
    return "\n".join(map(change, LOG.split("\n")))


def layout_2019(text):
    return re.sub(
        r"(\.\d\d)      0",
        r"\1  1e-07",
        text.replace("      -1", "").replace("    root", "").replace("#wrong", "error"),
    )


def test_a_real_log_with_wrong_values(read, shared):
    (trial,) = read((shared / "logs/wrong-result-ll128--1.log").read_text(), "all_reduce", 2)
    assert trial.outcome == "wrong"


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        LOG.replace("\n", "\r\n"),
        each_line(lambda line: "[1,0]<stdout>:" + line),
        each_line(lambda line: " 0: " + line),
        each_line(lambda line: "[0] " + line.replace("float", "float[0] ")),
        each_line(lambda line: "2026-01-02T03:04:05.6Z " + line),
        each_line(lambda line: line.lstrip("#")),
        each_line(lambda line: line + "\nnode:1:2 [0] NCCL INFO 1024 Bytes -> Algo 1 proto 0 time 9.5"),
        LOG.replace("-1    16.38", "-1node:1:2 [0] NCCL INFO Connected all rings\n    16.38"),
        re.sub(r"(?m)(      0)$", r"\1  2026-01-02 03:04:05", LOG),
        re.sub(r"(\.\d\d      0)", r"\1  9.0  11.0  11.0  2.5", LOG).replace(
            "#wrong", "#wrong i_min i_max i_p99 i_cv%"
        ),
        layout_2019(LOG),
        "\n".join(line for line in LOG.split("\n") if "Rank" not in line),
    ],
    ids=[
        "plain",
        "crlf",
        "mpirun",
        "srun",
        "inside-rows",
        "timestamps",
        "no-hashes",
        "nccl-lines",
        "split-row",
        "-S",
        "-I",
        "2019",
        "no-devices",
    ],
)
def test_every_form_gives_the_same_figures(read, text):
    (trial,) = read(text)
    assert (trial.check, trial.ranks, trial.outcome, figures(trial.rows)) == ("bench/all_reduce", 4, "ok", FIGURES)


def test_the_2017_layout_is_in_milliseconds(read):
    (trial,) = read(
        "nThread 1 nGpus 2 minBytes 8\n#   Rank  0 on  a device  0 [0x10] Synthetic\n"
        "#   Rank  1 on  a device  1 [0x20] Synthetic\n"
        "#      bytes  N  type  root  time  algbw  busbw  delta\n"
        "  1048576  262144  float  0  0.131  8.00  8.00  0e+00\n"
        " Out of bounds values : 0 OK\n".replace("delta", "res")
    )
    assert (trial.check, trial.ranks, figures(trial.rows)) == ("bench/broadcast", 2, [(1048576, 131.0, 8.0, 8.0)])


@pytest.mark.parametrize(
    ("text", "outcome", "rows"),
    [
        (LOG[: LOG.index("     1048576   ")], "hang", 2),
        (LOG[: LOG.index("26.21")], "hang", 2),
        (LOG[: LOG.index("26.21")] + "node: Test NCCL failure common.cu:1 'remote process exited'", "error", 2),
        (LOG[: LOG.index("26.21")] + "\nnode: Test timeout (60s) common.cu:1", "hang", 2),
        (LOG.replace("60.00      0", "60.00  2e+05"), "wrong", 3),
        (LOG.replace("48.00      0", "48.00      1"), "wrong", 3),
        (LOG.replace("0 OK", "1 FAILED"), "wrong", 3),
        (layout_2019(LOG).replace("1e-07", "1e+00").partition("# Out")[0], "wrong", 3),
        (JSON[: JSON.index('{"size":1048576') + 60], "hang", 1),
    ],
)
def test_failures(read, text, outcome, rows):
    (trial,) = read(text)
    assert (trial.outcome, len(trial.rows)) == (outcome, rows)


def test_it_asks_for_what_it_cannot_work_out(read):
    head = LOG[: LOG.index("        1024")]
    with pytest.raises(UsageError, match="Give --collective"):
        read(head)
    assert read(head, "all_reduce")[0].outcome == "hang"
    broadcast = "1048576 262144 float none 0 26.21 40.00 40.00 0 26.21 40.00 40.00 0\n"
    with pytest.raises(UsageError, match=r"Give --ranks\.$"):
        read(broadcast)
    assert read(broadcast, ranks=8)[0].check == "bench/broadcast"
    with pytest.raises(UsageError, match="do not fit all_gather on 4 ranks"):
        read(LOG, "all_gather")


def test_several_runs_in_one_log_are_several_launches(read):
    assert [(trial.round, len(trial.rows)) for trial in read(LOG * 3)] == [(0, 3), (1, 3), (2, 3)]
