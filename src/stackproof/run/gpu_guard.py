"""After a kill, makes sure that the GPUs are fit before another stack is judged on them. None is ever reset."""

import time
from collections.abc import Sequence

from stackproof import hardware
from stackproof.errors import Halted, HarnessFault
from stackproof.hardware import Gpu
from stackproof.run.driver import Driver
from stackproof_suites import first_failure

DRAIN_LIMIT_S = 60.0
SLACK_MIB = 256


class GpuGuard:
    def __init__(self, gpus: Sequence[Gpu], drivers: Sequence[Driver], allow_busy: bool) -> None:
        self._gpus = gpus
        self._drivers = drivers
        self._allow_busy = allow_busy
        self._before = {gpu.uuid: gpu.used_mib for gpu in gpus}

    def _occupied(self) -> list[Gpu]:
        # Beside other users' jobs, memory in use says nothing about ours, which the runner has seen exit.
        if self._allow_busy:
            return []
        running = hardware.processes()
        ours = [gpu for gpu in hardware.list_gpus() if gpu.uuid in self._before]
        return [gpu for gpu in ours if gpu.uuid in running or gpu.used_mib > self._before[gpu.uuid] + SLACK_MIB]

    def after_kill(self, culprit: Driver, check: str) -> None:
        after = f"after {check} on {culprit.name}"
        limit = time.monotonic() + DRAIN_LIMIT_S
        try:
            while occupied := self._occupied():
                if time.monotonic() > limit:
                    held = ", ".join(f"GPU {gpu.index} ({gpu.used_mib} MiB)" for gpu in occupied)
                    raise Halted(f"{held} stayed in use {after}. See `nvidia-smi`.")
                time.sleep(0.5)
        except hardware.SmiError as error:
            raise Halted(f"The GPUs cannot be read {after}: {error}.") from None
        witnesses = [driver for driver in self._drivers if driver.healthy and driver.session.alive()]
        if not witnesses:
            return
        # Twice, and by another stack where there is one, so that a stack's own race is not put down to the GPUs.
        witnesses.sort(key=lambda driver: driver is culprit)
        for witness in (witnesses * 2)[:2]:
            try:
                trial = witness.plain_start()["trials"][0]
            except HarnessFault as fault:
                raise Halted(f"The GPUs could not be checked {after}: {fault}.") from None
            if trial["outcome"] == "ok":
                return
        failed = first_failure.in_order(trial["evidence"]["ranks"])
        ranks = [rank["rank"] for rank in (failed[:1] if failed[0]["failed_t"] else failed)]
        named = ", ".join(dict.fromkeys(str(self._gpus[rank % len(self._gpus)].index) for rank in ranks))
        raise Halted(f"An all-reduce that had worked ends in {trial['outcome']} on GPU {named} {after}.")
