"""What is read from a job's output and from its hooks, and what is said when it cannot count."""

import math
import re

import pytest

from stackproof.errors import UsageError
from stackproof.judge import measures
from stackproof.planning.workloads import Patterns, Workload
from stackproof.run import refusals
from stackproof.run.printed import Printed
from stackproof.runtimes import mounts
from stackproof.stacks.config import Config
from stackproof.store import WorkloadEntry
from stackproof_suites.protocol import Refusal, Training
from stackproof_suites.watch import step_log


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
