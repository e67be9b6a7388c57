"""Reads the files that a workload was said to write. Releases round differently, so numbers are kept as numbers."""

import contextlib
import glob
import hashlib
import importlib
import math
import os
import random
import re
from typing import Any, Callable, Dict, Iterator, List, Sequence, Tuple

from stackproof_suites.protocol import Curve, OutputFile

MOST_FILES = 100  # one more is read, which shows that there were too many
MOST_NUMBERS = 2048  # of a file. Past that, each stands for a block
LARGEST_TEXT = 64 << 20
CHUNK = 1 << 20
_FLOAT = re.compile(rb"(?<![\w.])(-?(?:\d+\.\d+(?:[eE][-+]?\d+)?|\d+[eE][-+]\d+))(?!\w|\.\d)")
Stamps = Dict[str, Tuple[int, int]]


def stamps(folder: str, patterns: Sequence[str]) -> Stamps:
    """Return the files that match, each with its times of change. A folder stands for the files in it."""
    by_path = {}
    for pattern in patterns:
        for match in glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True):
            inside = [os.path.join(parent, name) for parent, _, names in os.walk(match) for name in names]
            for path in filter(os.path.isfile, inside or [match]):
                with contextlib.suppress(FileNotFoundError):  # the job may still be replacing its files
                    by_path[path] = (os.stat(path).st_mtime_ns, os.stat(path).st_ctime_ns)
    return by_path


def _rounded(number: float) -> Any:
    return float(f"{number:.6g}") if math.isfinite(number) else None


def _stride(count: int) -> int:
    return max(math.ceil(count / MOST_NUMBERS), 1)


def _weights(stride: int) -> List[float]:
    """Return weights for the sum of a block. They differ, since the plain sum of any row of probabilities is 1."""
    generator = random.Random(0)
    weights = [generator.random() - 0.5 for _ in range(stride)]
    length = math.sqrt(sum(weight**2 for weight in weights))
    return [weight / length for weight in weights]


def _text_output(name: str, text: bytes) -> OutputFile:
    parts = _FLOAT.split(text)
    numbers = [float(part) for part in parts[1::2]]
    stride = _stride(len(numbers))
    blocks = [numbers[start : start + stride] for start in range(0, len(numbers), stride)]
    weights = _weights(stride)
    sums = [_rounded(sum(number * weight for number, weight in zip(block, weights))) for block in blocks]
    return OutputFile(name, hashlib.sha256(b"\0".join(parts[::2])).hexdigest(), Curve(sums, stride), alike=stride > 1)


def _leaves(value: Any, path: str = "") -> Iterator[Tuple[str, Any]]:
    if hasattr(value, "keys"):
        for key in sorted(value.keys(), key=str):
            yield from _leaves(value[key], f"{path}/{key}")
    elif isinstance(value, (list, tuple)):
        for place, item in enumerate(value):
            yield from _leaves(item, f"{path}/{place}")
    else:
        yield path, value


def _array_output(name: str, loaded: Any) -> OutputFile:
    torch = importlib.import_module("torch")
    exact = hashlib.sha256()
    floats = []
    for path, value in _leaves(loaded):
        if not hasattr(value, "shape") and not isinstance(value, float):
            exact.update(f"{path}={value!r}".encode())
            continue
        tensor = torch.as_tensor(value).detach()
        exact.update(f"{path} {tuple(tensor.shape)}".encode())
        if tensor.is_floating_point():
            floats.append(tensor.reshape(-1))
        else:
            exact.update(repr(tensor.tolist()).encode())
    stride = _stride(sum(map(len, floats)))
    weights = torch.tensor(_weights(stride), dtype=torch.float64)
    blocks = (block for tensor in floats if len(tensor) for block in tensor.split(stride))
    sums = [_rounded(float(block.double().dot(weights[: len(block)]))) for block in blocks]
    return OutputFile(name, exact.hexdigest(), Curve(sums, stride), alike=True)


_LOADERS: Dict[Tuple[str, ...], Callable[[str], Any]] = {
    (".pt", ".pth", ".ckpt", ".bin"): lambda path: importlib.import_module("torch").load(path, map_location="cpu"),
    (".npy", ".npz"): lambda path: importlib.import_module("numpy").load(path),
    (".safetensors",): lambda path: importlib.import_module("safetensors.torch").load_file(path),
}


def _read(name: str, path: str, beat: Callable[[], None]) -> OutputFile:
    for endings, load in _LOADERS.items():
        if path.lower().endswith(endings):
            with contextlib.suppress(Exception):  # the file is of another type, or the stack lacks the library
                return _array_output(name, load(path))
    with open(path, "rb") as stream:
        if os.path.getsize(path) <= LARGEST_TEXT:
            return _text_output(name, stream.read())
        digest = hashlib.sha256()
        for chunk in iter(lambda: stream.read(CHUNK), b""):
            digest.update(chunk)
            beat()
    return OutputFile(name, digest.hexdigest())


def written(folder: str, patterns: Sequence[str], before: Stamps, beat: Callable[[], None]) -> List[OutputFile]:
    """Read the files that the launch wrote. A file that is as it was `before` is no output of the launch."""
    paths = sorted(path for path, stamp in stamps(folder, patterns).items() if before.get(path) != stamp)
    outputs = []
    for path in paths[: MOST_FILES + 1]:
        beat()
        with contextlib.suppress(OSError):
            outputs.append(_read(os.path.relpath(path, folder), path, beat))
    return outputs
