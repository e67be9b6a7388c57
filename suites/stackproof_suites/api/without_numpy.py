"""torch does not depend on NumPy, yet needs it for the last step of receiving an object, and so for checkpoints."""

import pickle
import sys
from typing import Any, Callable

NOTE = "it has no usable NumPy, without which torch cannot receive objects, so stackproof decoded them"


def decode_objects(note: Callable[[str], None]) -> None:
    """Decode received objects where torch cannot, so that the collectives are still tested."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    torch_decode = getattr(c10d, "_tensor_to_object", None)
    if not torch_decode:
        return
    has_noted = False

    def decode(tensor: Any, size: Any, *others: Any) -> Any:
        nonlocal has_noted
        try:
            return torch_decode(tensor, size, *others)
        except RuntimeError as error:
            if "Numpy is not available" not in str(error):
                raise
        if not has_noted:
            has_noted = True
            note(NOTE)
        return pickle.loads(bytes(tensor[: int(size)].tolist()))

    vars(c10d)["_tensor_to_object"] = decode
