"""What torch does where a job does not choose. A release may change that, and the job then changes unedited."""

import argparse
import contextlib
import datetime
import functools
import inspect
import io
import multiprocessing
import pickle
import warnings
from typing import Any, Dict

from stackproof_suites.api.lazy import torch

# Each is a path from `torch` to a value, or to a function that returns one.
SETTINGS = (
    "backends.cuda.matmul.allow_tf32",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cuda.flash_sdp_enabled",
    "backends.cuda.mem_efficient_sdp_enabled",
    "backends.cuda.cudnn_sdp_enabled",
    "backends.cuda.preferred_blas_library",
    "backends.cuda.preferred_linalg_library",
    "backends.cudnn.enabled",
    "backends.cudnn.allow_tf32",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "are_deterministic_algorithms_enabled",
    "compiled_with_cxx11_abi",
    "cuda.get_allocator_backend",
    "distributed.constants.default_pg_timeout",
    "distributed.constants.default_pg_nccl_timeout",
    "multiprocessing.get_sharing_strategy",
)
# The defaults of these callables' arguments are read from their signatures.
CALLABLES = (
    "distributed.init_process_group",
    "distributed.new_group",
    "nn.parallel.DistributedDataParallel",
    "nn.utils.clip_grad_norm_",
    "optim.Adam",
    "optim.AdamW",
    "optim.SGD",
    "optim.Optimizer.zero_grad",
    "save",
    "utils.data.DataLoader",
    "utils.data.DistributedSampler",
)
_PLAIN = (bool, int, float, type(None), datetime.timedelta)


def _at(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch)


def _loads_only_weights() -> bool:
    """Try torch.load, whose signature does not show its default."""
    stream = io.BytesIO()
    torch.save(argparse.Namespace(), stream)
    stream.seek(0)
    try:
        torch.load(stream)
    except pickle.UnpicklingError:
        return True
    return False


def _of_arguments(path: str) -> Dict[str, str]:
    parameters = inspect.signature(_at(path)).parameters.values()
    plain = [parameter for parameter in parameters if isinstance(parameter.default, _PLAIN)]
    return {f"{parameter.name} of torch.{path}": str(parameter.default) for parameter in plain}


def of_torch() -> Dict[str, str]:
    """Return the defaults that this torch has. One that cannot be read is left out."""
    defaults = {"the start method of multiprocessing": multiprocessing.get_start_method()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for path in SETTINGS:
            with contextlib.suppress(Exception):
                setting = _at(path)
                defaults[f"torch.{path}"] = str(setting() if callable(setting) else setting)
        for path in CALLABLES:
            with contextlib.suppress(Exception):
                defaults.update(_of_arguments(path))
        with contextlib.suppress(Exception):
            defaults["weights_only of torch.load"] = str(_loads_only_weights())
    return defaults
