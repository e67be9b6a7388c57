"""A small transformer, of layers that every torch has. It imports torch, so import it only inside a function."""

from typing import Collection

import torch
from torch import nn

VOCABULARY = 64
HEAD_WIDTH = 8


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)  # the gradient of a bias here would be rounding alone
        self.value = nn.Linear(width, width)
        self.mix = nn.Linear(width, width)
        self.second_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def _attend(self, hidden: torch.Tensor) -> torch.Tensor:
        rows, length = hidden.size(0), hidden.size(1)
        # The number of heads is left open, as under tensor parallelism a rank has only some.
        query = self.query(hidden).view(rows, length, -1, HEAD_WIDTH).transpose(1, 2)
        key = self.key(hidden).view(rows, length, -1, HEAD_WIDTH).transpose(1, 2)
        value = self.value(hidden).view(rows, length, -1, HEAD_WIDTH).transpose(1, 2)
        future = torch.ones(length, length, device=hidden.device).triu(1) * -1e9
        attention = (query @ key.transpose(2, 3) / HEAD_WIDTH**0.5 + future).softmax(-1)
        attended: torch.Tensor = attention @ value
        return attended.transpose(1, 2).reshape(rows, length, -1)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.mix(self._attend(self.first_norm(hidden)))
        # Not ReLU, at whose kink a rounding error would change a gradient outright.
        output: torch.Tensor = hidden + self.down(self.up(self.second_norm(hidden)).tanh())
        return output


class Transformer(nn.Module):
    def __init__(self, blocks: int, heads: int) -> None:
        super().__init__()
        width = heads * HEAD_WIDTH
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList([Block(width) for _ in range(blocks)])
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: torch.Tensor, skipped: Collection[int] = ()) -> torch.Tensor:
        hidden = self.embedding(tokens)
        for place, block in enumerate(self.blocks):
            if place not in skipped:
                hidden = block(hidden)
        logits: torch.Tensor = self.head(hidden)
        return logits

    def stage(self, place: int) -> nn.Module:
        """Return one block as a pipeline stage, with the same parameters. The two ends also get the outer layers."""
        layers = [self.blocks[place]]
        if place == 0:
            layers.insert(0, self.embedding)
        if place == len(self.blocks) - 1:
            layers.append(self.head)
        return nn.Sequential(*layers)
