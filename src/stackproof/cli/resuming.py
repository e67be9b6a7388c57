"""The options of a resumed `matrix`: those that the run stored, with the few that may change."""

from stackproof.cli.order import Order
from stackproof.errors import UsageError
from stackproof.run.resume import unmasked
from stackproof.stacks import spec
from stackproof.store import Manifest

# A resumed run may need another place in the queue, or more time.
_FREE = {"partition", "account", "time", "slurm_option", "allow_busy", "budget"}


def stored_order(manifest: Manifest, named: list[str], order: Order) -> Order:
    """The original command with --resume added is accepted, and so is --resume alone."""
    if not manifest.order or manifest.compared:
        raise UsageError(f"Run {manifest.id} is no matrix, so it cannot be resumed. Run it again.")
    stored, typed = Order(**manifest.order), order.model_dump(exclude_defaults=True)
    changed = [name for name, value in typed.items() if name not in _FREE and value != getattr(stored, name)]
    specs = [entry.spec for entry in manifest.stacks if not entry.control]
    if changed or (named and [spec.parse(text).spec for text in named] != specs):
        what = f"--{changed[0].replace('_', '-')}" if changed else "the stacks"
        raise UsageError(f"A resumed run keeps its own stacks and options. Leave out {what}, or start a new run.")
    return stored.model_copy(update=typed)


def with_secrets(order: Order) -> Order:
    tries = [f"{k}={v}" for text in order.tries or [] for k, v in unmasked(dict([text.split("=", 1)])).items()]
    return order.model_copy(update={"tries": tries})
