"""Wraps the backward passes and the optimizer steps of a workload. It must never change what the job does."""

import contextlib
import functools
import inspect
import os
import sys
from typing import Any, Callable, Dict, List

from stackproof_suites.protocol import STEPS_VARIABLE
from stackproof_suites.watch import tracker
from stackproof_suites.watch.step_recorder import Recorder

_UNSCALED = "_stackproof_unscaled"  # on a loss that GradScaler has scaled
_WRAPPED = "_stackproof_wrapped"
_RECORDERS: Dict[int, Recorder] = {}
# Checkpointing makes passes within a pass, on other threads too, and some optimizers step within one.
_OPEN_PASSES: List[None] = []


def _recorder() -> Recorder:
    """Return this process's recorder. A forked child gets its own."""
    pid = os.getpid()
    if pid not in _RECORDERS:
        _RECORDERS[pid] = Recorder(os.environ[tracker.FOLDER_VARIABLE])
    return _RECORDERS[pid]


def _as_loss(tensor: Any) -> Any:
    """Return the tensor, detached, if it is one number that can be read without waiting for a device."""
    tensor = getattr(tensor, _UNSCALED, tensor)
    tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    plain = type(tensor) is sys.modules["torch"].Tensor and tensor.device.type in ("cpu", "cuda")
    return tensor.detach() if plain and tensor.numel() == 1 else None


def _record_backward(tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
    first = tensors[0] if isinstance(tensors, (list, tuple)) else tensors
    gradient = grad_tensors[0] if isinstance(grad_tensors, (list, tuple)) else grad_tensors
    # A pass that is given its gradient starts from an activation, as in a pipeline's earlier stages.
    _recorder().backward(first.device, _as_loss(first) if gradient is None else None)


class _Observer:
    """All that the wrappers do beside the real call, in one place so that it can be hidden from torch.compile."""

    def entering(self) -> None:
        _OPEN_PASSES.append(None)

    def leaving(self) -> None:
        _OPEN_PASSES.pop()

    def passed(self, args: Any, options: Any) -> None:
        if not _OPEN_PASSES:
            with contextlib.suppress(Exception):
                _record_backward(*args, **options)

    def stepped(self) -> None:
        if not _OPEN_PASSES:
            with contextlib.suppress(Exception):
                _recorder().optimizer_step()

    def scaled(self, loss: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            setattr(result, _UNSCALED, loss.detach())


_OBSERVER = _Observer()


def _hide_from_compiler(dynamo: Any) -> None:
    for name in ("entering", "leaving", "passed", "stepped", "scaled"):
        setattr(_OBSERVER, name, dynamo.disable(getattr(_OBSERVER, name)))


def _patch_autograd(autograd: Any) -> None:
    real = autograd.backward

    @functools.wraps(real)
    def backward(*args: Any, **options: Any) -> Any:
        _OBSERVER.entering()
        try:
            result = real(*args, **options)
        finally:
            _OBSERVER.leaving()
        _OBSERVER.passed(args, options)
        return result

    autograd.backward = backward


def _wrap_step(kind: Any) -> None:
    real = kind.step
    if getattr(real, _WRAPPED, False) or not inspect.isfunction(real):
        return

    @functools.wraps(real)
    def step(*args: Any, **options: Any) -> Any:
        result = real(*args, **options)
        _OBSERVER.stepped()
        return result

    setattr(step, _WRAPPED, True)
    kind.step = step


def _patch_optimizers(module: Any) -> None:
    """Wrap the `step` of each class of optimizer when the class is first used, since each has its own."""
    real = module.Optimizer.__init__

    @functools.wraps(real)
    def initialise(self: Any, *args: Any, **options: Any) -> None:
        real(self, *args, **options)
        with contextlib.suppress(Exception):
            _wrap_step(type(self))

    module.Optimizer.__init__ = initialise


def _patch_scaler(name: str, module: Any) -> None:
    """Remember each loss as it was before scaling. The scale changes, and may overflow a loss that is finite."""
    scaler = getattr(module, name)
    real = vars(scaler).get("scale")
    if not real:
        return

    @functools.wraps(real)
    def scale(self: Any, outputs: Any) -> Any:
        result = real(self, outputs)
        _OBSERVER.scaled(outputs, result)
        return result

    scaler.scale = scale
    real_update = vars(scaler).get("update")
    if not real_update:
        return

    @functools.wraps(real_update)
    def update(self: Any, *args: Any, **options: Any) -> Any:
        _OBSERVER.stepped()  # a step that it skipped for an overflow is still a step of the job's
        return real_update(self, *args, **options)

    scaler.update = update


def _weigh_the_process(torch: Any) -> None:
    """Start reading the process's memory, so that a job with no backward pass has its peaks too."""
    recorder = _recorder()
    torch.cuda._lazy_call(lambda: recorder.weigh_in_background() if recorder is _recorder() else None)


def patches() -> Dict[str, Callable[[Any], None]]:
    """Return the patch for each module. There are none unless the job is a workload."""
    if STEPS_VARIABLE not in os.environ:
        return {}
    return {
        "torch": _weigh_the_process,
        "torch.autograd": _patch_autograd,
        "torch.optim.optimizer": _patch_optimizers,
        "torch.amp.grad_scaler": functools.partial(_patch_scaler, "GradScaler"),
        "torch.cuda.amp.grad_scaler": functools.partial(_patch_scaler, "GradScaler"),
        "torch.distributed.fsdp.sharded_grad_scaler": functools.partial(_patch_scaler, "ShardedGradScaler"),
        "torch._dynamo": _hide_from_compiler,
    }
