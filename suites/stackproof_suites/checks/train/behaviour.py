"""Small seeded programs. The host lists those whose results differ from the baseline's, and calls neither wrong."""

import math
import warnings
from typing import Any, Callable, List

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.train import programs, programs_on_ranks
from stackproof_suites.checks.train.reference import EXPECT_S, whole
from stackproof_suites.protocol import ProgramResult

MOST_NUMBERS = 16


def _numbers(result: Any) -> List[float]:
    tensor = whole(result) if torch.is_tensor(result) else torch.tensor(result, dtype=torch.float64)
    numbers = tensor.double().reshape(-1).tolist()
    return [float(f"{number:.7g}") for number in numbers[:: math.ceil(len(numbers) / MOST_NUMBERS)]]


def _result(name: str, program: Callable[[], Any]) -> ProgramResult:
    torch.manual_seed(0)
    try:
        result = program()
        if isinstance(result, str):
            return ProgramResult(name, text=result)
        numbers = _numbers(result)
    except Missing:
        raise
    except Exception as error:
        return ProgramResult(name, text=f"raises {optional.first_line(error)}")
    is_storable = all(abs(number) < 1e18 for number in numbers)  # NaN is not
    return ProgramResult(name, numbers) if is_storable else ProgramResult(name, text=str(numbers))


def run(rank: Rank) -> None:
    everything = {**programs.on_one_device(rank.device.target), **programs_on_ranks.on_all_ranks(rank)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, program in everything.items():
            with rank.collective("seeded programs", expect_s=EXPECT_S):
                try:
                    result = _result(name, program)
                except Missing:
                    continue
            if rank.rank == 0:
                rank.result(result)
