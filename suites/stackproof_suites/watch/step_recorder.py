"""Records the steps of one process. On a GPU it never waits: a step is written once the GPU has got that far."""

import atexit
import collections
import contextlib
import os
import sys
import threading
import time
from typing import Any, Deque, Dict, NamedTuple, Optional

from stackproof_suites.watch import step_log

MEMORY_EVERY_S = 0.25
EXIT_LIMIT_S = 2.0  # a GPU that is stuck in a collective must not keep a failed job from ending


class _Queued(NamedTuple):
    """A step that the GPU may not have finished."""

    kind: int
    host_t: float
    event: Any
    loss: Any  # a tensor on the host, to which the GPU copies the loss before the event


def _host_bytes() -> int:
    # Not getrusage, which counts the launcher that this process was forked from.
    with open("/proc/self/status", encoding="utf-8", errors="replace") as stream:
        sizes = [int(line.split()[1]) for line in stream if line.startswith(("VmHWM:", "VmRSS:"))]
    return max(sizes) * 1024


class Recorder:
    def __init__(self, folder: str) -> None:
        self._pid = os.getpid()
        self._fd = os.open(step_log.path_for(folder, self._pid), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        self._torch = sys.modules["torch"]
        self._gpu: Any = None  # the GPU of the first backward pass. Asking about any other could create a context there
        self._queued: Deque[_Queued] = collections.deque()
        self._last_event: Any = None
        self._last_t = 0.0
        self._memory_t = float("-inf")
        self._has_gradients: Optional[bool] = None  # None until a backward pass is seen
        self._peaks: Dict[int, int] = {}
        self._ending = threading.Event()
        self._weigher: Optional[threading.Thread] = None
        atexit.register(self._finish)
        self._write_memory()

    def _write(self, kind: int, number: float) -> None:
        os.write(self._fd, step_log.RECORD.pack(kind, number))

    def _write_step(self, kind: int, t: float, loss: Any) -> None:
        self._write(kind, t)
        if loss is not None:
            self._write(step_log.LOSS, float(loss))

    def _write_peak(self, kind: int, size: int) -> None:
        """Write a peak only if it is new, since whatever is written counts as progress."""
        if size > self._peaks.get(kind, 0):
            self._peaks[kind] = size
            self._write(kind, size)

    def _write_gpu_peak(self) -> None:
        """Write the peak from the allocator's own counts, which takes no call to CUDA."""
        cuda = self._torch.cuda
        if self._gpu is not None:
            self._write_peak(step_log.GPU_BYTES, cuda.max_memory_allocated(self._gpu))
        elif self._weigher and self._has_gradients is None:
            self._write_peak(step_log.GPU_BYTES, max(map(cuda.max_memory_allocated, range(cuda.device_count()))))

    def _write_memory(self) -> None:
        self._memory_t = time.monotonic()
        self._write_peak(step_log.HOST_BYTES, _host_bytes())
        self._write_gpu_peak()

    def weigh_in_background(self) -> None:
        """Read the GPU's peak until the first backward pass. A job that has none gives no other moment for that."""

        def weigh() -> None:
            while not self._ending.wait(MEMORY_EVERY_S) and self._has_gradients is None:
                with contextlib.suppress(Exception):
                    self._write_gpu_peak()

        self._weigher = threading.Thread(target=weigh, daemon=True)
        self._weigher.start()

    def _write_finished(self) -> None:
        """Write the steps that the GPU has finished, timed by its own clock, since the host runs ahead of it."""
        while self._queued and self._queued[0].event.query():
            done = self._queued.popleft()
            if self._last_event is None:
                self._last_t = done.host_t
            else:
                self._last_t += self._last_event.elapsed_time(done.event) / 1000
            self._last_event = done.event
            self._write_step(done.kind, self._last_t, done.loss)

    def _queue(self, kind: int, loss: Any) -> None:
        torch = self._torch
        if loss is not None and loss.device == self._gpu:
            pinned = torch.empty(1, dtype=torch.float32, device="cpu", pin_memory=True)
            loss = pinned.copy_(loss.float().reshape(1), non_blocking=True)
        elif loss is not None and loss.is_cuda:
            loss = None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        self._queued.append(_Queued(kind, time.monotonic(), event, loss))

    def _is_capturing(self) -> bool:
        """Tell whether a CUDA graph is being captured. Then nothing runs, and a query would spoil the capture."""
        capturing = getattr(self._torch.cuda, "is_current_stream_capturing", None)
        if not capturing:
            return False
        with self._torch.cuda.device(self._gpu):
            return bool(capturing())

    def _record(self, kind: int, loss: Any = None) -> None:
        if self._gpu is None:
            self._write_step(kind, time.monotonic(), loss)
        elif self._is_capturing():
            return
        else:
            self._queue(kind, loss)
            self._write_finished()
        if time.monotonic() - self._memory_t > MEMORY_EVERY_S:
            self._write_memory()

    def backward(self, device: Any, loss: Any) -> None:
        """Record a backward pass. `loss` is a plain tensor of one element, or None."""
        if self._gpu is None and device.type == "cuda":
            self._gpu = device
        self._has_gradients = True
        self._record(step_log.BACKWARD_T, loss)

    def optimizer_step(self) -> None:
        """Record a step. Optimizers that share the gradients of one pass, or wrap each other, make one together."""
        if self._has_gradients is False:
            return
        if self._has_gradients:
            self._has_gradients = False
        self._record(step_log.OPTIMIZER_T)

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        with contextlib.suppress(Exception):
            self._ending.set()
            if self._weigher:  # a thread that is inside torch when the interpreter ends would crash it
                self._weigher.join(EXIT_LIMIT_S)
            limit_t = time.monotonic() + EXIT_LIMIT_S
            self._write_memory()
            while self._queued and time.monotonic() < limit_t:
                self._write_finished()
                time.sleep(0.001)
