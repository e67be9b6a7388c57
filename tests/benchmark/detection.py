"""Plants faults and harmless changes in real stacks and real jobs, and counts what `matrix` says of each."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmark import Figure, protection
from support import packages
from support.harness import HERE, Cli, doubled
from support.user_jobs import JOBS

ONCE = ("--trials", 1)
ROUNDS = ("--rounds", 6)
OLD = f"{HERE},name=old"
NEW = f"{HERE},name=new,env.CANDIDATE=1"


class Plant(NamedTuple):
    """One candidate. Each of its checks meets a change of its own."""

    stack: str
    checks: list[str]
    options: tuple = ONCE
    baseline: str = OLD


def double(names, checks, options=ONCE, **env):
    variables = "".join(f",env.{name}={value}" for name, value in env.items())
    return Plant(doubled(names, "new") + variables, checks.split(), options)


def jobs(names, options):
    return Plant(NEW, [f"workload/{name}" for name in names.split()], options)


RARER = "conform/gather conform/scatter conform/all_to_all_uneven conform/objects conform/functional conform/coalesced"
TRAINING = "train/ddp train/fsdp2 train/tensor-parallel train/pipeline train/checkpoint-upgrade"
PLAIN = "conform/bitwise conform/all_gather conform/barrier conform/reduce"
SERVING = "conform/groups conform/bursts bench/grouped_calls bench/two_communicators"
SITE = "FOLDER/site"  # which holds a package that no longer loads
SIZES = ("--sizes", "8,64K", *ROUNDS)
FAULTS = [
    double("calls.wrong_answers", RARER),
    double("calls.takes_only_plain_backends", "init/default-backend init/mixed-backend init/device-mesh"),
    double("one_bit+lazy_gather+open_barrier+no_reduce", PLAIN),
    double("calls.lacks_parts", "conform/all_reduce conform/all_gather"),
    double("calls.lacks_parts", "bench/all_reduce", ("--dtypes", "fp32,bf16", "--sizes", "64K", *ONCE)),
    double("segfault", "conform/all_reduce"),
    double("stall", "conform/all_reduce"),
    double("never_starts", "init/startup"),
    double("slow_start", "init/startup", ("--trials", 8), DOUBLE_START_S=1),
    double("flaky", "init/rendezvous-file", ("--trials", 20), FLAKY=1),
    double("slow_unless_cured", "bench/all_reduce", SIZES),
    double("deaf_to_timeouts", "hazard/missing-rank", ("--timeout", 3, *ONCE)),
    double("training.wrong_gradients+training.misreads_others", TRAINING),
    double("training.forgets_the_optimizer+training.no_pipelining", "train/checkpoint train/pipeline"),
    double("memory.leak", "memory/leak", LEAK_BYTES=65536),
    double("memory.leak_in_chunks", "memory/leak"),
    double("memory.leaky_init", "memory/leak"),
    double("compute.wrong_attention+compute.optimizer_forgets_the_decay", "compute/attention compute/optimizer"),
    double("compute.wrong_gradients", "compute/matmul compute/norms compute/operators compute/transformer-step"),
    double("compute.attention_overflows_at_an_edge", "compute/attention-edges"),
    double("compute.one_wrong_element", "compute/convolution compute/deterministic"),
    double("compute.failing_operator+compute.refuses_long_sequences", "compute/operators compute/large-inputs"),
    double("compute.slow_convolution+compute.greedy_norm", "compute/convolution compute/norms", ROUNDS),
    double("compute.slow_launches", "compute/launch", ROUNDS),
    double("calls.wrong_subgroups+calls.drops_a_small_broadcast+calls.wrong_when_asynchronous", SERVING),
    double("calls.wrong_after_a_restart", "init/restart"),
    double("training.asks_others_for_more", "train/checkpoint-upgrade"),
    Plant(f"{NEW},env.PYTHONPATH={SITE}", ["packages/import"]),
    Plant(f"{NEW},env.FAULT=forgets", ["workload/resuming-resume"], ("--rounds", 2)),
    Plant(NEW, ["skips/it", "says-less/it", "wrong/it", "returns/it", "raises/it"]),
    jobs(
        "diverges never-falls a-fifth-higher collapses rises-at-the-end turns-nan turns-infinite nan-once "
        "loss-no-longer-printed crashes-behind-tee raises-in-a-script gives-up hangs "
        "other-text other-score score-is-nan writes-nothing torch-flat torch-nan",
        ("--rounds", 2),
    ),
    jobs(
        "ten-percent-slower slow-last-third one-long-pause slow-every-tenth pause-between-lines "
        "takes-longer lower-throughput more-memory",
        ROUNDS,
    ),
]
HARMLESS = [
    Plant(NEW, ["conform/all_reduce", "train/ddp", "own-label/it", "says-more/it"]),
    Plant(NEW, ["init/startup", "bench/all_reduce"], SIZES),
    Plant(NEW, ["compute/matmul", "compute/attention", "compute/convolution", "compute/launch"], ROUNDS),
    Plant(f"{NEW},env.PYTHONPATH={SITE}", ["packages/import"], baseline=f"{OLD},env.PYTHONPATH={SITE}"),
    Plant(NEW, ["train/behaviour", "train/checkpoint-upgrade"]),
    Plant(NEW, ["conform/all_gather"], baseline=doubled("calls.lacks_parts", "old")),
    double("memory.leak", "memory/leak", LEAK_BYTES=65536, LEAK_UNTIL=700),
    jobs(
        "the-same faster two-percent-slower slow-warm-up rounds-otherwise five-percent-higher no-seed other-batches "
        "more-steps new-warnings score-rounds-otherwise higher-throughput",
        ROUNDS,
    ),
]
INFERENCE = "other-text other-score score-is-nan score-rounds-otherwise writes-nothing takes-longer more-memory"
OWN_CHECKS = {
    "skips": "if NEW: raise Unsupported('our_kernels is not installed')",
    "says-less": "NEW or rank.expect(torch.ones(1), [1], 'the fused weights')",
    "wrong": "rank.expect(torch.ones(2)[NEW:], [1, 1], 'the tokens')",
    "returns": "return False if NEW else None",
    "raises": "assert not NEW",
    "own-label": "rank.expect(torch.ones(1), [1], 'the weights of process %d' % os.getpid())",
    "says-more": "NEW and rank.expect(torch.ones(1), [1], 'the fused weights')",
}
OWN_HEAD = """import os, torch
from stackproof_suites.api.rank import Unsupported
from stackproof_suites.api.registry import check
NEW = int(os.environ.get("CANDIDATE", 0))
"""


def _section(name):
    keys = {"name": name, "command": f"python planted_job.py {name}", "stall": "20"}
    if name.startswith("torch-"):
        keys |= {"command": f"FAULT=${{CANDIDATE:+{name[6:]}}} python faulty_training.py {name[6:]}", "stall": "120"}
    elif name in INFERENCE.split() or name.endswith("throughput"):
        keys |= {"command": f"{keys['command']} inference", "outputs": "answer.json"}
    else:
        keys |= {"step_time_pattern": r"time (\S+) ms", "step_time_unit": "ms", "loss_pattern": r"loss: ([\d.]+)"}
    if name == "resuming-resume":
        command = "python resuming_job.py"
        keys |= {"name": "resuming", "command": command, "checkpoint": "out", "resume_command": f"{command} --resume"}
        keys["loss_pattern"] = r"loss (\S+)"
    if name == "crashes-behind-tee":
        keys["command"] += " | tee log.txt"
    if name == "raises-in-a-script":
        keys["command"] += "; true"
    return "[[workload]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def _prepare(folder, plant):
    packages.install(folder / "site", "pinned", "import torch; torch.removed_api", requires=["torch==2.5.1"])
    for job in (JOBS / "planted_job.py", JOBS / "resuming_job.py", JOBS / "gate/faulty_training.py"):
        shutil.copy(job, folder)
    bodies = [
        f"@check('{name}/it', 'x', joined=True)\ndef it(rank):\n    {line}\n" for name, line in OWN_CHECKS.items()
    ]
    (folder / "ours.py").write_text(OWN_HEAD + "".join(bodies))
    sections = [_section(check.partition("/")[2]) for check in plant.checks if check.startswith("workload/")]
    (folder / "my.toml").write_text("checks_file = 'ours.py'\n" + "".join(sections))


def _alarms(plant):
    """For each of its checks, the reason that fails the gate, or None."""
    with tempfile.TemporaryDirectory() as folder:
        _prepare(Path(folder), plant)
        stacks = [stack.replace("FOLDER", folder) for stack in (plant.baseline, plant.stack)]
        result = Cli(folder).matrix(*stacks, "--config", "my.toml", *plant.options, only=plant.checks)
        gating = [each for each in result.stack("new")["findings"] if each["gates"]]
    for check in plant.checks:
        yield check, next((each for each in gating if each["check"] == check or each["verdict"] == "broken"), None)


def _count(plants, words):
    """How many there are, and how many raised an alarm."""
    alarms = []
    for plant in plants:
        for check, reason in _alarms(plant):
            alarms.append(bool(reason))
            said = f"{reason['verdict']}: {reason['text'][:110]}" if reason else check
            print(f"  {words[bool(reason)]:<13}{said}", flush=True)
    return len(alarms), sum(alarms)


def figures():
    planted, caught = _count(FAULTS, ("MISSED", "caught"))
    yield Figure(
        "planted faults that fail the gate", f"{caught} of {planted}", "all, of 60 or more", caught == planted >= 60
    )
    planted, alarms = _count(HARMLESS, ("let through", "FALSE ALARM"))
    yield Figure(
        "harmless changes that fail it",
        f"{alarms} of {planted}",
        "at most 1, of 20 or more",
        alarms <= 1 and planted >= 20,
    )
    yield from protection.figures()
