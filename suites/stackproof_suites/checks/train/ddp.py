"""DistributedDataParallel, plain and with the options that change which gradients it reduces."""

from typing import Any, Tuple

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.train.reference import (
    EXPECT_S,
    ROWS_PER_RANK,
    STEPS,
    Reference,
    Trainee,
    inputs,
    next_token,
    row_losses,
)

BUCKET_MB = 0.01  # several buckets, even of so small a model


def wrap(rank: Rank, model: Any, bucket_mb: float = BUCKET_MB, **options: Any) -> Any:
    options.update(rank.device.ddp_options())
    return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket_mb, **options)


class _Accumulating(Trainee):
    def backward(self, rows: "torch.Tensor") -> "torch.Tensor":
        first, second = rows.chunk(2)
        with self.wrapped.no_sync():
            early = next_token(self.wrapped, first)
            (early.mean() / 2).backward()
        late = next_token(self.wrapped, second)
        (late.mean() / 2).backward()
        return torch.cat([early, late])


def _skipped_by(rank: int) -> Tuple[int, ...]:
    """Return the blocks that a rank skips. Of three, no rank uses the last, and only even ranks use the second."""
    return (1, 2) if rank % 2 else (2,)


class _Skipping(Trainee):
    def backward(self, rows: "torch.Tensor") -> "torch.Tensor":
        losses = row_losses(self.wrapped(inputs(rows), _skipped_by(self.share.place)), rows)
        losses.mean().backward()
        return losses


def _with_skipped_blocks(model: Any, batch: "torch.Tensor", step: int) -> "torch.Tensor":
    even, odd = (row_losses(model(inputs(batch), _skipped_by(rank)), batch) for rank in (0, 1))
    is_odd = torch.tensor([float(row // ROWS_PER_RANK % 2) for row in range(len(batch))]).to(batch.device)
    return even * (1 - is_odd) + odd * is_odd


def _with_last_rank_run_dry(model: Any, batch: "torch.Tensor", step: int) -> "torch.Tensor":
    """Return the losses as under Join, where a rank without data adds zeros and still counts in the average."""
    counts = torch.ones(len(batch))
    if step == STEPS - 1:
        counts[-ROWS_PER_RANK:] = 0
    return next_token(model, batch) * counts.to(batch.device)


def _plain(rank: Rank) -> None:
    reference = Reference(rank)
    for trainee_class, title in ((Trainee, "DDP"), (_Accumulating, "DDP with no_sync")):
        model = reference.new_model()
        trainee_class(reference, title, model, wrap(rank, model)).train()


def _unused_parameters(rank: Rank) -> None:
    reference = Reference(rank, blocks=3, objective=_with_skipped_blocks)
    model = reference.new_model()
    _Skipping(reference, "DDP with unused parameters", model, wrap(rank, model, find_unused_parameters=True)).train()


def _uneven_inputs(rank: Rank) -> None:
    join = optional.find("Join", "algorithms.join")
    if join is None:
        rank.note("uneven inputs left out: this torch has no Join")
        return
    rank.shows("uneven inputs under Join")
    reference = Reference(rank, objective=_with_last_rank_run_dry)
    model = reference.new_model()
    trainee = Trainee(reference, "DDP with Join", model, wrap(rank, model))
    with join([trainee.wrapped]):
        trainee.train(STEPS - 1 if rank.rank == rank.size - 1 else STEPS)
    trainee.expect_weights(STEPS - 1)  # Join has sent them to the rank that stopped early


def run(rank: Rank) -> None:
    for part in (_plain, _unused_parameters, _uneven_inputs):
        with rank.collective("training steps", expect_s=EXPECT_S):
            part(rank)
