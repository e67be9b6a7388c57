"""The seeded programs of train/behaviour that need only one device. Each uses torch's defaults wherever it can.

Only the programs about random numbers draw any, so that one changed generator does not change every result.
"""

import concurrent.futures
import functools
import importlib
from typing import Any, Callable, Dict, List, Tuple

from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing

Programs = Dict[str, Callable[[], Any]]  # each returns a tensor, a list of numbers or a text
STEPS = 12

# The arguments that each of these needs.
LAYERS = {
    "Linear": (8, 4),
    "Conv2d": (2, 2, 3),
    "Embedding": (8, 4),
    "LSTM": (4, 4),
    "MultiheadAttention": (8, 2),
    "TransformerEncoderLayer": (8, 2, 16),
}
INITIALISERS = ("kaiming_normal_", "xavier_uniform_", "trunc_normal_", "orthogonal_")
OPTIMIZERS = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "NAdam", "RAdam", "Adafactor", "Muon")
SCHEDULERS: Dict[str, Tuple[Any, ...]] = {
    "StepLR": (4,),
    "LinearLR": (),
    "PolynomialLR": (),
    "CosineAnnealingLR": (8,),
    "CosineAnnealingWarmRestarts": (5,),
    "OneCycleLR": (1.0, STEPS + 1),
}
COMPILER_SETTINGS = (
    ("_dynamo", "automatic_dynamic_shapes"),
    ("_dynamo", "cache_size_limit"),
    ("_dynamo", "capture_scalar_outputs"),
    ("_dynamo", "inline_inbuilt_nn_modules"),
    ("_dynamo", "optimize_ddp"),
    ("_inductor", "emulate_precision_casts"),
    ("_inductor", "fallback_random"),
    ("_inductor", "graph_partition"),
)


def _member(module: Any, name: str) -> Any:
    if not hasattr(module, name):
        raise Missing(name)
    return getattr(module, name)


def fixed(target: "torch.device", rows: int, columns: int) -> "torch.Tensor":
    """Return a matrix that looks random, and is the same in every release."""
    return (torch.arange(rows * columns, dtype=torch.float64) ** 2).sin().float().view(rows, columns).to(target)


def _first_weights(name: str) -> "torch.Tensor":
    layer = _member(torch.nn, name)(*LAYERS[name])
    return torch.cat([parameter.detach().view(-1) for parameter in layer.parameters()])


def _initialised(name: str, target: "torch.device") -> Any:
    return _member(torch.nn.init, name)(torch.empty(4, 4, device=target))


def _optimized(name: str, target: "torch.device") -> "torch.Tensor":
    weight = fixed(target, 4, 4).requires_grad_()
    optimizer = _member(torch.optim, name)([weight], lr=0.1)
    for step in range(STEPS):
        weight.grad = fixed(target, 4, 4).cos() + step / STEPS
        optimizer.step()
    return weight


def _rates(make: Callable[[Any], Any]) -> List[float]:
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0, momentum=0.9)
    scheduler = make(optimizer)
    rates = []
    for _ in range(STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def _scheduler(name: str, optimizer: Any) -> Any:
    return _member(torch.optim.lr_scheduler, name)(optimizer, *SCHEDULERS[name])


def _two_schedulers(optimizer: Any) -> Any:
    stages = [_scheduler(name, optimizer) for name in ("LinearLR", "CosineAnnealingLR")]
    return _member(torch.optim.lr_scheduler, "SequentialLR")(optimizer, stages, milestones=[3])


def _second_epoch_of_one_rank() -> List[int]:
    dataset: Any = range(30)
    sampler: Any = torch.utils.data.distributed.DistributedSampler(dataset, num_replicas=4, rank=1)
    sampler.set_epoch(1)
    return list(sampler)


def _samplers() -> Programs:
    data = torch.utils.data
    dataset: Any = list(range(12))
    return {
        "the order of a shuffling DataLoader": lambda: torch.cat(list(data.DataLoader(dataset, 4, shuffle=True))),
        "the order of DistributedSampler": _second_epoch_of_one_rank,
        "the draws of WeightedRandomSampler": lambda: list(data.WeightedRandomSampler([1.0, 2.0, 3.0, 4.0], 12)),
        "the first part of random_split": lambda: [int(item) for item in data.random_split(dataset, [8, 4])[0].indices],
    }


def _random_numbers(target: "torch.device") -> Programs:
    # A GPU splits a large tensor between its threads in another way than a small one.
    large = 1 << 20
    return {
        "randn": lambda: torch.randn(large, device=target),
        "rand": lambda: torch.rand(large, device=target),
        "randint": lambda: torch.randint(1 << 20, (16,), device=target),
        "randperm": lambda: torch.randperm(16, device=target),
        "multinomial": lambda: torch.multinomial(torch.ones(4, 64, device=target), 4),
        "the mask of dropout": lambda: torch.nn.functional.dropout(torch.ones(large, device=target)),
    }


def _clipped(target: "torch.device") -> Any:
    weight = fixed(target, 4, 4).requires_grad_()
    weight.grad = fixed(target, 4, 4)
    torch.nn.utils.clip_grad_norm_([weight], 1.0)
    return weight.grad


def _type_under_autocast(name: str, target: "torch.device") -> str:
    with _member(torch, "autocast")(target.type, dtype=torch.bfloat16):
        values = fixed(target, 4, 4).bfloat16()
        argument = (4,) if name.endswith("norm") else 1
        return str(_member(torch.nn.functional, name)(values, argument).dtype)


def _fully_masked_row(target: "torch.device") -> Any:
    values = fixed(target, 2, 8).view(1, 1, 2, 8)
    visible = torch.tensor([[False, False], [True, True]], device=target)
    return _member(torch.nn.functional, "scaled_dot_product_attention")(values, values, values, visible)[0, 0, 0, :1]


def _compiler_setting(module: str, name: str) -> str:
    if not hasattr(torch, "compile"):
        raise Missing("torch.compile")
    return repr(_member(importlib.import_module(f"torch.{module}.config"), name))


def _compiler_setting_in_another_thread() -> str:
    """A backward pass and a server's workers run in threads of their own, and may compile there."""
    read = functools.partial(_compiler_setting, "_dynamo", "suppress_errors")
    was_on = read() == "True"
    config: Any = importlib.import_module("torch._dynamo.config")
    config.suppress_errors = not was_on
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return "applies" if pool.submit(read).result() == read() else "does not apply"
    finally:
        config.suppress_errors = was_on


def on_one_device(target: "torch.device") -> Programs:
    programs: Programs = {}
    for name in LAYERS:
        programs[f"the first weights of {name}"] = functools.partial(_first_weights, name)
    for name in INITIALISERS:
        programs[f"nn.init.{name}"] = functools.partial(_initialised, name, target)
    for name in OPTIMIZERS:
        programs[f"the weights after {STEPS} steps of {name}"] = functools.partial(_optimized, name, target)
    for name in SCHEDULERS:
        programs[f"the learning rates of {name}"] = functools.partial(_rates, functools.partial(_scheduler, name))
    for name in ("softmax", "layer_norm", "rms_norm"):
        programs[f"the type of {name} under autocast"] = functools.partial(_type_under_autocast, name, target)
    for module, name in COMPILER_SETTINGS:
        programs[f"the default of torch.{module}.config.{name}"] = functools.partial(_compiler_setting, module, name)
    programs["a setting of the compiler, in another thread"] = _compiler_setting_in_another_thread
    programs["the learning rates of SequentialLR"] = functools.partial(_rates, _two_schedulers)
    programs["a gradient after clip_grad_norm_"] = functools.partial(_clipped, target)
    programs["attention for a query that sees no key"] = functools.partial(_fully_masked_row, target)
    return {**programs, **_samplers(), **_random_numbers(target)}
