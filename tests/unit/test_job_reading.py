"""What is read from a job's output and from its hooks, and what is said when it cannot count."""

import math
import os
import re
import subprocess
import sys

import pytest

from stackproof.config import Config
from stackproof.errors import UsageError
from stackproof.judge import measures
from stackproof.planning.workloads import Patterns, Workload
from stackproof.run import refusals
from stackproof.run.printed import Printed
from stackproof.runtimes import mounts
from stackproof.store import WorkloadEntry
from stackproof_suites.protocol import Refusal, Training
from stackproof_suites.watch import node, programs, protection, step_log


def read(lines, **patterns):
    printed = Printed(Patterns(**{name: re.compile(text) for name, text in patterns.items()}))
    for number, line in enumerate(lines):
        printed.read(line, number)
    return printed.over(Training(wall_s=len(lines)))


@pytest.mark.parametrize(
    "pattern",
    [r"loss: ([\d.]+)", r"loss: (\d+\.\d{2}) \(", r"(?:lm )?loss: (?P<loss>[0-9.eE+-]+)", r"[(]?loss: (\S+)"],
)
@pytest.mark.parametrize(
    ("word", "value"), [("nan", "NaN"), ("NaN", "NaN"), ("-inf", "infinite"), ("Infinity", "infinite")]
)
def test_a_nan_is_found_whatever_the_pattern(pattern, word, value):
    losses = read(["loss: 1.25 (x)", f"loss: {word} (x)", "loss: information"], loss=pattern).losses
    assert (losses.seen, losses.not_finite.number, losses.not_finite.value) == (2, 2, value)


@pytest.mark.parametrize(
    ("line", "rate"),
    [
        ("41.50 tokens/s: 'The reason'", 41.5),
        ("Throughput: 1,200.5 tok/s", 1200.5),
        ("batch 7 images/sec = 310", 310),
        ("{'eval_samples': 3, 'samples_per_second': 12.5}", 12.5),
        ("downloaded 41.5 MB/s", None),
    ],
)
def test_a_printed_rate_is_read_with_no_pattern_even_if_it_comes_once(line, rate):
    figures = measures.figures(read([line]), WorkloadEntry(command=""))
    assert figures.get(measures.Measure.THROUGHPUT) == (rate and pytest.approx(1 / rate))
    assert measures.Measure.WALL_TIME in figures


def test_a_pause_that_the_printed_times_leave_out_is_measured():
    lines = [text for step in range(20) for text in ["ms 100"] + ["saving"] * 16 * (step == 10)]
    figures = measures.figures(read(lines, step_time=r"ms (\d+)"), WorkloadEntry(command="", wants_steps=True))
    assert figures[measures.Measure.BETWEEN_LINES] == pytest.approx(2)


def test_the_losses_within_an_optimizer_step_are_summed(tmp_path):
    records = []
    for step, losses in enumerate([(1.0, 2.0), (0.5, 0.25), (math.nan, 1.0)]):
        records += [record for loss in losses for record in ((step_log.BACKWARD_T, step), (step_log.LOSS, loss))]
        records.append((step_log.OPTIMIZER_T, step))
    (tmp_path / "steps-1").write_bytes(b"".join(step_log.RECORD.pack(*record) for record in records))
    losses = step_log.read(str(tmp_path), 0).losses
    assert (losses.source, losses.curve.means, losses.not_finite.number) == ("optimizer", [3.0, 0.75, None], 3)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("/old/bin/python train.py", "Change the command, `/old/bin/python train.py`"),
        ("uv run train.py", "Change the command, `uv run train.py`"),
        ("bash run.sh", "Change setup.sh:2, `source /old/bin/activate`"),
        ("./train.py", "Change ./train.py:1, `#!/old/bin/python`"),
    ],
)
def test_another_torch_is_refused_with_the_line_to_change(tmp_path, command, words):
    (tmp_path / "run.sh").write_text("# /old was ours\n. setup.sh\npython train.py\n")
    (tmp_path / "setup.sh").write_text("set -e\nsource /old/bin/activate\n")
    (tmp_path / "train.py").write_text("#!/old/bin/python\n" if command.startswith(".") else "import torch\n")
    workload = Workload("workload/train", command, str(tmp_path), 600)
    with pytest.raises(UsageError, match=re.escape(words)):
        refusals.refuse(workload, "new", Refusal(other_torch="/old/lib/python3.11/site-packages/torch"))


def test_a_launch_has_a_limit_by_default():
    endless = Workload("workload/train", "python train.py", ".", 600)
    assert (endless.limit_s(None), endless.limit_s(60), endless.limit_s(3600)) == (300, 60, 300)


def test_where_no_overlay_can_be_laid_a_mount_must_say_whether_it_may_be_written():
    mounts.refuse_unprotected(Config(container={"mounts": ["/a:/a:ro", "/b:/b:rw,z"]}), "ssh")
    with pytest.raises(UsageError, match="/data:/in:ro, or as /data:/in:rw"):
        mounts.refuse_unprotected(Config(container={"mounts": ["/data:/in"]}), "ssh")
    pod = {
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "x"}}],
        "containers": [{"name": "stack", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
    }
    config = Config(kubernetes={"patch": {"spec": {"template": {"spec": pod}}}})
    with pytest.raises(UsageError, match="readOnly"):
        mounts.refuse_unprotected(config, "kubernetes")


@pytest.mark.parametrize(
    ("line", "code", "out"),
    [
        ("sh -c 'exit 3' | tee /dev/null", 3, ""),
        ("yes | head -1 && echo trained", 0, "y\ntrained\n"),
        ("yes | head -1", 0, "y\n"),
        ("false | cat; true", 0, ""),
        ("echo 'a\\tb' | cat; exit 4", 4, "a\tb\n"),
    ],
)
def test_a_pipe_hides_no_status_and_the_command_does_what_it_did(line, code, out):
    command = node._seeing_through_a_pipe(["sh", "-c", line], dict(os.environ))
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, out)


@pytest.mark.parametrize(
    ("ending", "failed"),
    [
        ("pass", False),
        ("sys.exit()", False),
        ("os._exit(0)", False),
        ("sys.exit(1)", True),
        ("1 / 0", True),
        ("os.abort()", True),
    ],
)
def test_how_a_python_program_ends_is_known_without_its_status(tmp_path, ending, failed):
    start = f"import os, sys; from stackproof_suites.watch import programs; programs.announce({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", f"{start}; {ending}"], capture_output=True, cwd=tmp_path)
    assert programs.failures(str(tmp_path)) == [failed]


def test_links_are_followed_out_of_the_folder_and_the_innermost_mount_decides(tmp_path):
    for name in ("home/job", "a", "b", "c", "env/bin"):
        (tmp_path / name).mkdir(parents=True)
    links = {"home/job/runs": "a", "a/latest": "b", "home/job/last.pt": "c/new.pt", "home/job/up": "home"}
    for link, target in (links | {"home/job/python": "env/bin/python"}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    job, home = str(tmp_path / "home/job"), str(tmp_path / "home")
    assert set(protection._with_linked([job])) == {job, *(str(tmp_path / name) for name in "abc")}
    assert protection._to_cover([str(tmp_path), job], []) == [str(tmp_path)]
    assert protection._to_cover([str(tmp_path), job], [home]) == [str(tmp_path), job]
