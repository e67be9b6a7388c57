"""What a user writes about a workload, and what is read from the job's own output and step files."""

import math
import re

import pytest

from stackproof.app import workloads
from stackproof.config import Config, WorkloadSection
from stackproof.errors import UsageError
from stackproof.options.commands import MatrixOptions
from stackproof.planning.settings import select_checks
from stackproof.run.printed import Printed
from stackproof.stacks import config_file, workload_config
from stackproof.system import redact
from stackproof_suites.protocol import Source, Training
from stackproof_suites.watch import step_log

SECTION = '[[workload]]\nname = "a"\ncommand = "python a.py"\n'


def loaded(tmp_path, text):
    (tmp_path / "my.toml").write_text(text)
    return config_file.load(tmp_path / "my.toml")


def test_commands_are_named_after_their_script_module_or_program():
    commands = ["A=b.py torchrun --nproc_per_node=8 src/Train.py", "python train.py", "python -m llm.fit", "./go", "ü"]
    config = Config()
    workloads.apply(MatrixOptions(workload=commands), config)
    assert [each.name for each in config.workload] == ["train", "train-2", "llm.fit", "go", "job"]


def test_options_override_the_config_whose_paths_begin_at_its_folder(tmp_path):
    (tmp_path / "job").mkdir()
    config = loaded(tmp_path, SECTION + 'directory = "job"\nduration = 30\nstall = "2m"\nloss_tolerance = "0.5 %"\n')
    workloads.apply(MatrixOptions(duration="1m"), config)
    found = workload_config.meaning(config.workload[0])
    assert (found.directory, found.for_s, found.stall_s, found.loss_tolerance) == (
        str(tmp_path / "job"),
        60,
        120,
        0.005,
    )


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("loss_tolerance = 0.02", 'Write it like "2%"'),
        ("loss_pattern = 'loss'", "one pair of brackets"),
        ("loss_pattern = '('", "not a regular expression"),
        ("step_time_pattern = '(a)'\nthroughput_pattern = '(b)'", "Keep one"),
        ('loss_pattern = "loss (\\S+)"', "in single quotes"),
        ("duration = 'soon'", "duration"),
        ("directory = 'nowhere'", "no folder"),
        ("warmup = 3", "warmup_steps"),
        (SECTION, "two workloads"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, more, words):
    with pytest.raises(UsageError, match=words):
        loaded(tmp_path, SECTION + more)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workload": [" "]}, "is empty"),
        ({"workload": ["python 'a.py"]}, "Check its quotes"),
        ({"duration": "1m"}, "Add --workload"),
    ],
)
def test_a_mistake_in_the_options_is_named(options, words):
    with pytest.raises(UsageError, match=words):
        workloads.apply(MatrixOptions(**options), Config())


@pytest.mark.parametrize(("key", "header"), [("workload", "[[workload]]"), ("container", "[container]")])
def test_a_section_that_is_written_as_a_key_is_shown_its_header(tmp_path, key, header):
    with pytest.raises(UsageError, match=re.escape(f"Write {header} on")):
        loaded(tmp_path, f"{key} = 'python a.py'")


def test_choosing_workloads_needs_one():
    with pytest.raises(UsageError, match="Add --workload"):
        select_checks(["workload/*"])


def test_secrets_are_masked_in_a_command_and_given_again_on_resuming():
    command = "HF_TOKEN=abc python a.py --api-key 'x y' --password=$OURS --max-tokens 4096"
    stored = redact.masked_line(command)
    assert stored == command.replace("abc", redact.MASK).replace("x y", redact.MASK)
    config = Config(workload=[WorkloadSection(name="a", command=stored)])
    with pytest.raises(UsageError, match="Give that --workload again"):
        workloads.restore_secrets(MatrixOptions(workload=["python b.py"]), config)
    workloads.restore_secrets(MatrixOptions(workload=[command]), config)
    assert config.workload[0].command == command


def printed(text, **patterns):
    reader = Printed(workload_config.meaning(WorkloadSection(name="a", command="a", **patterns)).patterns)
    reader.read("starting", 1.0)
    reader.read(text, 7.0)
    return reader.over(Training(losses=step_log.losses(Source.BACKWARD, [[9.0]])))


def test_patterns_read_times_rates_and_losses():
    text = "took 900 loss: 2.5, \ntook 20 loss: \x1b[1m1E-1\x1b[0m took 40 loss: nan\ntook ? loss: n/a"
    found = printed(text, step_time_pattern=r"took (\S+)", step_time_unit="ms", loss_pattern=r"loss: (\S+)")
    assert (found.steps.first_s, found.steps.seconds.means) == (7.0, [0.02, 0.04])
    assert (found.losses.curve.means, found.losses.not_finite.number) == ([2.5, 0.1, None], 3)
    rates = printed("10 tok/s\n2,000 tok/s\n0 tok/s", throughput_pattern=r"(\S+) tok/s")
    assert (rates.steps.seconds.means, rates.losses.source) == ([0.1, 0.0005], Source.BACKWARD)


def test_a_pattern_that_never_matches_does_not_fall_back_on_the_hooks():
    assert printed("nothing", loss_pattern=r"loss (\S+)").losses is None


def test_the_files_of_all_processes_make_one_launch(tmp_path):
    def write(pid, step_s, losses):
        records = [(step_log.HOST_BYTES, pid)]
        for number, loss in enumerate(losses):
            records += [(step_log.BACKWARD_T, 100 + number * step_s), (step_log.LOSS, loss)]
        whole = b"".join(step_log.RECORD.pack(*each) for each in records)
        (tmp_path / f"steps-{pid}").write_bytes(whole + b"\1\2")  # killed as it wrote

    write(1, 1.0, [1.0] * 1000)
    write(2, 2.0, [3.0] * 999 + [math.inf])
    write(3, 9.0, [math.nan] * 2)  # it only tuned the batch size
    found = step_log.read(str(tmp_path), 90)
    assert (found.steps.seen, found.steps.first_s, set(found.steps.seconds.means)) == (1000, 10, {2.0})
    assert (found.losses.curve.stride, found.losses.curve.means[-2:]) == (4, [2.0, None])
    assert (found.losses.not_finite, found.host_bytes) == ((1000, "infinite", False), 3)
