"""What the processes of a workload have loaded. It is read from outside, so it needs no hooks."""

import glob
import importlib.util
import os
import re
import sys
import time
from typing import Dict, Optional, Sequence, Set

from stackproof_suites.protocol import Refusal, Training
from stackproof_suites.system import procs
from stackproof_suites.watch import programs
from stackproof_suites.watch.process import Process

LONGEST_PAUSE_S = 5.0
_TORCH = re.compile(r" (/.*/torch/_C\.[^/\n]*so)$", re.MULTILINE)
_CUDA_CONTEXT = "/dev/nvidia-uvm"  # mapped with the first context, and not by a mere look at the driver


def _torch_files_of_the_stack() -> Set[str]:
    """Return the files of the stack's own torch._C. This process runs in the stack's interpreter."""
    spec = importlib.util.find_spec("torch")
    folder = os.path.dirname(spec.origin) if spec and spec.origin else ""
    return {os.path.realpath(path) for path in glob.glob(os.path.join(glob.escape(folder), "_C.*so"))}


class Loaded:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._torch_of_the_stack = _torch_files_of_the_stack()
        self._torch: Set[str] = set()
        self._on_gpu = False
        self._host_bytes = 0
        self._next_t: Dict[int, float] = {}

    def _look_at(self, process: Process) -> None:
        maps = procs.read(process.pid, "maps")
        loaded = set(_TORCH.findall(maps))
        self._torch |= loaded
        # Where the hooks are in torch, they know better whether the work itself is on a GPU.
        if _CUDA_CONTEXT in maps and not (loaded and process.history.pid):
            self._on_gpu = True
        self._host_bytes = max(self._host_bytes, procs.peak_bytes(process.pid))

    def update(self, alive: Sequence[Process]) -> None:
        """Look at each process that is due. That holds up its page faults, so an older process is due less often."""
        now = time.monotonic()
        self._next_t = {process.pid: self._next_t.get(process.pid, now) for process in alive}
        for process in alive:
            if now >= self._next_t[process.pid]:
                self._next_t[process.pid] = now + min((now - process.began_t) / 20, LONGEST_PAUSE_S)
                self._look_at(process)

    @property
    def other_torch(self) -> Optional[str]:
        others = sorted(path for path in self._torch if os.path.realpath(path) not in self._torch_of_the_stack)
        return os.path.dirname(others[0]) if others else None

    def refusal(self) -> Optional[Refusal]:
        if self.other_torch:
            return Refusal(other_torch=self.other_torch)
        interpreters = programs.interpreters(self._folder)
        if interpreters and not self._torch and os.path.realpath(sys.prefix) not in interpreters:
            return Refusal(other_python=min(interpreters.values()))
        return None

    def added_to(self, training: Training) -> Training:
        return training._replace(
            torch=bool(self._torch or training.host_bytes),  # the hooks weigh each process that imports torch
            on_gpu=self._on_gpu or bool(training.gpu_bytes),
            host_bytes=max(training.host_bytes or 0, self._host_bytes) or None,
            programs_failed=programs.failures(self._folder),
        )
