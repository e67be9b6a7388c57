"""An LSTM, for which cuDNN has kernels of its own."""

import functools
from typing import Any

from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.compute import precision
from stackproof_suites.checks.compute.cases import Operation

STAGES = 4  # each step forgets about half of the state, and so of its error


def _reference(layer: Any, sequence: "torch.Tensor") -> "torch.Tensor":
    of_input, of_state, first_bias, second_bias = (weight.detach().double() for weight in layer.parameters())
    state = cell = sequence.new_zeros(sequence.size(1), layer.hidden_size)
    states = []
    for item in sequence:
        gates = item @ of_input.t() + state @ of_state.t() + first_bias + second_bias
        let_in, keep, candidate, let_out = gates.chunk(4, dim=1)
        cell = keep.sigmoid() * cell + let_in.sigmoid() * candidate.tanh()
        state = let_out.sigmoid() * cell.tanh()
        states.append(state)
    return torch.stack(states)


def operation(rank: Rank, length: int, batch: int, width: int) -> Operation:
    layer = torch.nn.LSTM(width, width).to(rank.device.target)
    inputs = {"the sequence": precision.random(rank, "float32", length, batch, width)}
    tolerance = precision.tolerance(precision.of_cudnn(rank, "float32"), 2 * width, STAGES)
    return Operation(lambda sequence: layer(sequence)[0], functools.partial(_reference, layer), inputs, tolerance)
