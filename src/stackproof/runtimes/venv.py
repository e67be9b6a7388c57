"""Stacks that run as processes of this host: virtual environments made with uv, and the user's own interpreters."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import uv

from stackproof.accelerators.nvidia import Gpu
from stackproof.build import indexes, layers
from stackproof.build.layers import Layer
from stackproof.errors import BrokenStack, UsageError
from stackproof.runtimes.interface import Log, Need, Runtime, Started
from stackproof.stacks import catalog
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared
from stackproof.system import children, paths
from stackproof_suites.system.procs import KILL_LIMIT_S

FINISHED = "stackproof-packages.txt"  # written last, so an interrupted build is made again


def _uv(arguments: Sequence[str], env: dict[str, str], log: Log) -> None:
    children.follow([uv.find_uv_bin(), "--no-progress", "--color=never", *arguments], log, "the install", env)


def _packages(python: str) -> list[str]:
    listed = indexes.run_uv("pip", "list", "--format=freeze", "--python", python, env=indexes.environment())
    return listed.stdout.split()


def _interpreter(request: str) -> str:
    """This Python if it suits, or else one that uv finds or fetches."""
    env = indexes.environment()
    env["PATH"] = os.pathsep.join([os.path.join(sys.base_prefix, "bin"), env.get("PATH", "")])
    find = ("python", "find", "--system", "--no-project", "--python-preference=system", request)
    if (found := indexes.run_uv(*find, env=env)).returncode:
        indexes.run_uv("python", "install", "--no-bin", request, env=env)
        found = indexes.run_uv(*find, env=env)
    if found.returncode:
        raise UsageError(
            f"A stack needs Python {request}, which is not installed and cannot be downloaded. "
            "Put one on PATH, or install the stack yourself and pass it as python:PATH."
        )
    return found.stdout.strip()


def host_environment(env: dict[str, str], stack: Stack, python: str) -> dict[str, str]:
    """Without what would put stackproof's own environment in front of the stack's."""
    dropped = ("VIRTUAL_ENV", "PYTHONHOME", *["PYTHONPATH"] * (stack.kind == "built"))
    path = os.pathsep.join([os.path.dirname(python), env.get("PATH", "")])
    return {name: value for name, value in env.items() if name not in dropped} | {"PATH": path}


class VenvRuntime(Runtime):
    name = "venv"

    def __init__(self, torch_index: str | None = None, throwaway: bool = False) -> None:
        self._torch_index = torch_index
        self._throwaway = throwaway
        self._made: list[Path] = []

    def discard(self) -> None:
        while self._made:
            folder = self._made.pop()
            shutil.rmtree(folder, ignore_errors=True)
            Path(f"{folder}.lock").unlink(missing_ok=True)

    def _folder(self, stack: Sequence[Layer]) -> Path:
        return paths.cache() / "venvs" / stack[-1].digest(*(layer.digest() for layer in stack[:-1]))

    def needs(self, stack: Stack, lock: Prepared | None = None) -> list[Need]:
        if stack.kind != "built":
            return []
        build = catalog.resolve(stack)
        if build.swap and build.static:
            return []
        torch = layers.torch_layer(build, lock)
        needs, wanted = [], [torch]
        if (self._folder(wanted) / FINISHED).exists():
            installed = (self._folder(wanted) / FINISHED).read_text().split()
            with contextlib.suppress(BrokenStack):
                wanted += [layers.nccl_layer(build, torch, installed)] if build.swap else []
        else:
            _interpreter(torch.python)
            needs.append(Need(torch.digest(), paths.cache(), layers.TORCH_BYTES, layers.TORCH_SECONDS / 2))
        if build.swap and (needs or not (self._folder(wanted) / FINISHED).exists()):
            needs.append(Need(torch.digest(build.swap), paths.cache(), layers.NCCL_BYTES, layers.NCCL_SECONDS))
        return needs

    def interpreter(self, stack: Stack) -> Path:
        """Where `prepare` will put it."""
        if stack.kind == "python":
            return Path(stack.ref)
        build = catalog.resolve(stack)
        wanted = [layers.torch_layer(build, None)]
        package = f"nvidia-nccl-cu{(build.cuda or '12').partition('.')[0]}"
        return self._folder(wanted + [layers.nccl_layer(build, wanted[0], [package])] * bool(build.swap)) / "bin/python"

    def _make(self, stack: Sequence[Layer], log: Log) -> tuple[Path, list[str]]:
        """Each stack has its own environment. uv links the files from its cache, so torch is stored once."""
        folder = self._folder(stack)
        folder.parent.mkdir(parents=True, exist_ok=True)
        python = folder / "bin" / "python"
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ((folder / FINISHED).exists() and python.exists()):
                shutil.rmtree(folder, ignore_errors=True)
                self._made += [folder] * self._throwaway
                _uv(
                    ["venv", "--no-project", "--python", _interpreter(stack[0].python), str(folder)],
                    indexes.environment(),
                    log,
                )
                for layer in stack:
                    arguments: Sequence[str] = layer.arguments
                    if layer is not stack[-1]:  # the same versions as the stack without the swap
                        arguments = ["--no-deps", *(self._folder([layer]) / FINISHED).read_text().split()]
                    env = indexes.for_layer(layer, self._torch_index)
                    # A throwaway's downloads go with it, and do not stay in uv's cache.
                    if (own := self._folder(stack[: stack.index(layer) + 1])) in self._made:
                        env["UV_CACHE_DIR"] = str(own / "cache")
                    _uv(["pip", "install", "--python", str(python), *arguments], env, log)
                subprocess.run([python, paths.IMAGES / "warm.py"], capture_output=True, check=False)
                (folder / FINISHED).write_text("\n".join(_packages(str(python))))
        return python, (folder / FINISHED).read_text().split()

    def prepare(self, stack: Stack, log: Log, lock: Prepared | None = None) -> Prepared:
        if stack.kind == "python":
            return Prepared(runtime="in place", target=stack.ref, packages=_packages(stack.ref))
        build = catalog.resolve(stack)
        torch = layers.torch_layer(build, lock)
        python, below = self._make([torch], log)
        packages = below
        if build.swap:
            python, packages = self._make([torch, layers.nccl_layer(build, torch, below)], log)
        version = next(python.parents[1].glob("lib/python3*")).name.removeprefix("python")
        return Prepared(runtime=self.name, target=str(python), python=version, packages=packages, torch_packages=below)

    def start(self, stack: Stack, prepared: Prepared, exchange: Path, gpus: Sequence[Gpu], log: Path) -> Started:
        env = host_environment(dict(os.environ), stack, prepared.target)
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in gpus)
        entry = [f"{exchange}/stackproof_suites/__main__.py", "supervise", str(exchange), str(exchange)]
        with open(log, "ab") as out:
            try:
                process = children.start([prepared.target, *entry], env | stack.env, out)
            except OSError as error:
                raise BrokenStack(f"{prepared.target} cannot be run: {error.strerror}") from None

        def stop() -> None:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(KILL_LIMIT_S + 5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)

        return Started(lambda: process.poll() is None, stop, network="host")
