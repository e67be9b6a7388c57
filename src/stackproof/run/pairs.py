"""Narrows a hang to the pairs of GPUs that show it. Pairs that share no GPU run side by side."""

import math
import time

from stackproof import plan
from stackproof.judge.checks import CheckResult
from stackproof.run.driver import Driver, Request
from stackproof.settings import Settings
from stackproof.store import Pair, Recorder
from stackproof_suites.registry import all_checks, one_job

MOST_SWEEPS = 10


def worthwhile(result: CheckResult, settings: Settings) -> bool:
    check = all_checks()[result.check]
    return len(settings.gpus) > 2 and check.layout is one_job and check.name != "init/gpu-subset"


def narrow(driver: Driver, result: CheckResult, settings: Settings, recorder: Recorder, budget_s: float) -> None:
    gpus, request = settings.gpus, Request([all_checks()[result.check]], 2)
    ends_at = time.monotonic() + budget_s
    failing: set[tuple[int, int]] = set()
    # A hang that comes now and then needs several sweeps before a pair can be called clean.
    rate = result.failed / len(result.trials)
    sweeps = 1 if rate == 1 else min(math.ceil(math.log(0.05) / math.log1p(-rate)), MOST_SWEEPS)
    for chosen in plan.tournament(len(gpus)) * sweeps:
        if time.monotonic() > ends_at:
            return
        chosen = [pair for pair in chosen if pair not in failing]
        envs = [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[place].uuid for place in pair)} for pair in chosen]
        for pair, trial in zip(chosen, driver.side_by_side(request, envs), strict=True):
            members = (gpus[pair[0]].index, gpus[pair[1]].index)
            recorder.add(Pair(stack=result.stack, check=result.check, members=members, outcome=trial.outcome))
            failing.update([pair] * (trial.outcome != "ok"))
