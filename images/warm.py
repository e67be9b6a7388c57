"""Imports what the checks import, so that Python writes the bytecode once and not in every container."""

import contextlib
import importlib
import sys

sys.dont_write_bytecode = False
for module in ("torch", "torch.distributed.run", "torch._dynamo"):
    with contextlib.suppress(Exception):
        importlib.import_module(module)
