"""Training features against one unsharded model. Those on the same number of ranks share one launch."""

import functools

from stackproof_suites.api.registry import check, group
from stackproof_suites.checks.train import behaviour, checkpoint, compiled, ddp, pipeline, sharded, upgrade

group("train", "Training: must match one unsharded model", noun="training check", place=33)

# Four ranks make a mesh of two by two, and on a host with an NVSwitch they use it.
_check = functools.partial(check, joined=True, trains=True, thorough=True, enough_ranks=4)

_check("train/ddp", "Wrong gradients with accumulation, unused parameters or uneven inputs")(ddp.run)
_check("train/fsdp", "A loss that goes astray under FullyShardedDataParallel")(sharded.fsdp)
_check("train/fsdp2", "A loss that goes astray under fully_shard")(sharded.fsdp2)
_check("train/tensor-parallel", "A loss that flatlines once layers are split over a DeviceMesh")(
    sharded.tensor_parallel
)
_check("train/pipeline", "Gradients that are lost or scaled wrongly between pipeline stages")(pipeline.run)
_check("train/checkpoint", "A job that resumes with other weights or optimizer state than it saved")(checkpoint.run)
_check("train/checkpoint-upgrade", "Checkpoints that cannot be read after the upgrade", hands_over=True)(upgrade.run)
_check("train/behaviour", "A loss that does not repeat after the upgrade, though nothing is wrong")(behaviour.run)

# Every rank compiles the same program, and its GPU idles meanwhile.
_compiling = functools.partial(_check, enough_ranks=2)
_compiling("train/compile", "A DDP job that fails or drifts once torch.compile traces it", work_s=10)(compiled.traced)
_compiling("train/inductor", "The same once torch.compile generates its kernels", work_s=40)(compiled.generated)
