"""The steps of the self-test: the code that is most likely to be wrong on a real GPU, and what each must show."""

import contextlib
import json
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from stackproof import store
from stackproof.judge.enums import Verdict
from stackproof.report.summary import Check, Summary
from stackproof.selftest.commands import Commands, StepFailed
from stackproof_suites.protocol import Outcome, SkipCause

SMALL, LARGE = 8, 16 << 20
MODES = ("pipelined", "blocking", "graph")
TF32_AS_IN_NGC = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1"
CLOCKS_AGREE_WITHIN = 1.5
STALL_S = 20


class Problem(NamedTuple):
    text: str


class Note(NamedTuple):
    """What was not tested, or is wrong with the stack and not with stackproof."""

    text: str


Lines = Iterator[Problem | Note]


class Step(NamedTuple):
    name: str
    expected_s: int  # on one card
    run: Callable[[Commands], Lines]


def _check_problems(check: Check) -> Lines:
    if check.skip_cause in (SkipCause.MISSING, SkipCause.UNSUPPORTED):
        yield Note(f"{check.check} was not tested: {check.reason}")
    elif not check.trials:
        yield Problem(f"{check.check} did not run: {check.reason}")
    elif check.known_defect:
        yield Note(f"{check.check} fails for {check.known_defect.text}")
    elif check.outcomes[Outcome.OK] < check.trials:
        yield Problem(f"{check.check} failed: {check.blame or check.message}")


def _all_ok(summary: Summary) -> Lines:
    stack = summary.stacks[0]
    if stack.verdict is Verdict.BROKEN:
        raise StepFailed(f"the stack is broken. {stack.reasons[0]}")
    for check in summary.checks:
        yield from _check_problems(check)
    if stack.verdict is Verdict.INCOMPLETE:
        yield Problem(stack.reasons[0])


def _check_named(summary: Summary, name: str) -> Check:
    return next(check for check in summary.checks if check.check == name)


def _blames_rank(summary: Summary, name: str, rank: int) -> Lines:
    check = _check_named(summary, name)
    if not check.trials:
        yield from _check_problems(check)
    elif rank not in check.suspect_ranks:
        yield Problem(f"{name} should name rank {rank}, and says: {check.blame or 'nothing'}")


def prepare(commands: Commands) -> Lines:
    built = json.loads(commands.run("build", commands.subject.spec, *commands.subject.stack_options))
    for stack in built["stacks"]:
        if stack["broken"]:
            yield Problem(f"the stack is broken: {stack['broken']}")


def doctor(commands: Commands) -> Lines:
    lines = json.loads(commands.run("doctor", commands.subject.spec, *commands.gpu_options))["checks"]
    for line in lines:
        if line["status"] == "failure":
            yield Problem(f"{line['check']}: {line['text']}")
        elif line["status"] == "could not check":
            yield Note(f"{line['check']} could not be checked: {line['text']}")


def collectives(commands: Commands) -> Lines:
    checks = "conform,bench,init/startup,init/pairs,init/eager,init/lazy,init/teardown,init/launch-torchrun"
    summary = commands.matrix("--only", checks, "--sizes", f"{SMALL},{LARGE}", "--modes", ",".join(MODES))
    yield from _all_ok(summary)
    all_reduces = [row for row in summary.measurements if row.check == "bench/all_reduce"]
    times = {(row.mode, row.bytes): row.time_us for row in all_reduces}
    for mode in MODES:
        if (mode, LARGE) not in times:
            yield Note(f"the all-reduce was not timed in the mode {mode}")
        elif times[mode, LARGE] < 1.2 * times[mode, SMALL]:  # the time of queueing is the same for every size
            yield Problem(f"in the mode {mode}, the timing does not wait for the GPU")
    stack = summary.stacks[0]
    chosen = stack.nccl_choices
    if not (chosen and chosen.transports and chosen.version == stack.observed.nccl_loaded):
        yield Problem("NCCL's version and transport could not be read from its log")


def training(commands: Commands) -> Lines:
    yield from _all_ok(commands.matrix("--only", "train", env=TF32_AS_IN_NGC))


def kernels(commands: Commands) -> Lines:
    summary = commands.matrix("--only", "compute,packages", env=TF32_AS_IN_NGC)
    yield from _all_ok(summary)
    for check in summary.checks:
        yield from (Note(f"{check.check}: {note}") for note in check.notes if "left out" in note)
    if summary.kernels and not any(kernel.backend for kernel in summary.kernels):
        yield Problem("no kernel's backend could be read from the profiler")
    if summary.kernels and not any(kernel.peak_bytes for kernel in summary.kernels):
        yield Problem("no kernel's peak memory was seen")


def resumption(commands: Commands) -> Lines:
    """The control is the same stack again, and so can read the stack's checkpoints."""
    yield from _all_ok(commands.matrix("--only", "train/checkpoint-upgrade", "--control"))
    yield from _all_ok(commands.matrix("--only", "init/restart"))


def checkpoint(commands: Commands) -> Lines:
    """Run train/checkpoint alone, so that it makes the launch's first product, when cuBLAS settles on TF32."""
    yield from _all_ok(commands.matrix("--only", "train/checkpoint", env=TF32_AS_IN_NGC))


def memory(commands: Commands) -> Lines:
    summary = commands.matrix("--only", "memory")
    yield from _all_ok(summary)
    if not any(row.memory and row.memory.value > 0 for row in summary.overview):
        yield Problem("memory/footprint found no GPU memory")


def hazards(commands: Commands) -> Lines:
    chosen = ("duplicate-gpu", "chief-only-collective", "rank-stopped", "size-mismatch", "restart-shared-store")
    summary = commands.matrix("--only", ",".join(f"hazard/{name}" for name in chosen))
    if summary.stacks[0].verdict is not Verdict.PASS:
        yield Problem(summary.stacks[0].reasons[0])
    duplicate = _check_named(summary, "hazard/duplicate-gpu")
    if duplicate.trials and not duplicate.outcomes[Outcome.ERROR]:
        yield Problem("hazard/duplicate-gpu should be refused with an error")
    yield from _blames_rank(summary, "hazard/chief-only-collective", 1)
    stopped = store.load(Path(summary.path)).of(summary.stacks[0].name, "hazard/rank-stopped")
    yield from _blames_rank(summary, "hazard/rank-stopped", stopped[0].ranks - 1 if stopped else 1)


def workload(commands: Commands) -> Lines:
    _, command = commands.job("train")
    # The folder, which holds the job, is our own. And the host may allow no overlay.
    mount = ["--mount", f"{commands.folder}:rw"]
    summary = commands.matrix("--only", "workload/*", *mount, "--workload", shlex.join(command))
    yield from _all_ok(summary)
    logs = "".join(path.read_text(encoding="utf-8") for path in Path(summary.path, "logs").iterdir())
    printed_time = re.search(r"own step time: ([\d.]+) s", logs)
    measured = next((row for row in summary.workloads if row.step_s and row.loss and row.gpu_bytes), None)
    if not (printed_time and measured and measured.step_s):
        yield Problem("the job's steps, loss and GPU memory were not all seen")
    elif not 1 / CLOCKS_AGREE_WITHIN < measured.step_s / float(printed_time[1]) < CLOCKS_AGREE_WITHIN:
        yield Problem(f"the hooks timed a step at {measured.step_s:.4f} s, and the job itself at {printed_time[1]} s")


def _finds_the_stall(summary: Summary) -> Lines:
    (check,) = summary.checks
    if not check.outcomes[Outcome.HANG]:
        yield Problem(f"the job hangs, and that was not found. {check.message or ''}")
    elif check.suspect_ranks != [1]:
        yield Problem(f"rank 1 stalls, and it says: {check.blame}")


def watch(commands: Commands) -> Lines:
    yield from _finds_the_stall(Summary.model_validate_json(commands.run(*commands.watching_a_stall(STALL_S))))


def _rank_pid(job_file: Path) -> str:
    """Return the id that this host has for a rank of the job, even in a container."""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if path.read_bytes().split(b"\0")[1:3] == [b"-u", bytes(job_file)]:  # as torchrun starts it
                return path.parent.name
    raise StepFailed("the job's ranks are not among this host's processes")


def attach(commands: Commands) -> Lines:
    """Attach to a stalled job. `watch` only starts the job in its stack, and ends it afterwards."""
    with commands.started(*commands.watching_a_stall(3600)) as holder:
        commands.wait_until(lambda: "rank 1 stalls" in commands.output or holder.poll() is not None)
        if holder.poll() is not None:
            raise StepFailed(f"the job ended before it stalled: {commands.last_line}")
        document = commands.run("attach", _rank_pid(commands.job_file), "--for", "5")
    yield from _finds_the_stall(Summary.model_validate_json(document))


# A pull or a build takes what the network gives, so it lies outside the steps' time.
PREPARE = Step("prepare", 600, prepare)
STEPS = (
    Step("doctor", 15, doctor),
    Step("collectives", 130, collectives),
    Step("kernels", 70, kernels),
    Step("training", 90, training),
    Step("checkpoint", 35, checkpoint),
    Step("resumption", 90, resumption),
    Step("memory", 50, memory),
    Step("workload", 50, workload),
    Step("hazards", 110, hazards),
    Step("watch", 45, watch),
    Step("attach", 35, attach),
)
