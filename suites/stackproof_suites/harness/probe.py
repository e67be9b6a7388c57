"""What a stack really is: its versions, the NCCL that is loaded, and the features that it has."""

import ctypes
import importlib
import importlib.util
import os
import platform
import shutil
import sys
import traceback
from typing import Any, Dict, List, Optional

from stackproof_suites.api import device
from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.registry import Json
from stackproof_suites.checks.bench.nccl_tests import find_binaries
from stackproof_suites.checks.hazard.across_nodes import TEST_LINK
from stackproof_suites.harness import events
from stackproof_suites.system import fabric, network

# An allowlist, because the rest of the environment may hold secrets.
RECORDED_PREFIXES = ("NCCL_", "TORCH_", "CUDA_", "GLOO_", "OMP_", "FI_", "UCX_", "NVIDIA_PYTORCH_", "_CUDA_COMPAT_")
RECORDED_LIBRARIES = ("libcuda", "libnccl", "libnvshmem", "libibverbs", "libfabric", "libucp", "libmpi")


def version_text(version: Any) -> Optional[str]:
    if version is None:
        return None
    if isinstance(version, int):
        base = 1000 if version < 10000 else 10000
        version = (version // base, version % base // 100, version % 100)
    return ".".join(str(part) for part in version[:3])


def mapped() -> List[str]:
    with open("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
        return [line.split(None, 5)[-1].strip() for line in maps]


def libraries() -> Dict[str, str]:
    """The files of the loaded libraries that carry data between ranks, whose names give their versions."""
    names = {os.path.basename(path) for path in mapped()}
    return {name.partition(".so")[0]: name for name in sorted(names) if name.startswith(RECORDED_LIBRARIES)}


def nccl_files() -> List[str]:
    return [path for path in mapped() if os.path.basename(path).startswith("libnccl.so")]


def loaded_nccl() -> Json:
    """Ask the mapped library: torch's own answer is the version that it was compiled against."""
    built = version_text(device.built_nccl())
    for path in nccl_files():
        code = ctypes.c_int()
        ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code))
        return {"nccl_built": built, "nccl_loaded": version_text(code.value), "nccl_linkage": "dynamic"}
    return {"nccl_built": built, "nccl_loaded": built, "nccl_linkage": "static" if built else None}


def nccl_config() -> Dict[str, str]:
    """Settings that NCCL reads from files, which the environment does not show."""
    settings = {}
    for path in ("/etc/nccl.conf", os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")):
        if os.access(path, os.R_OK):
            with open(path, encoding="utf-8", errors="replace") as stream:
                pairs = [line.strip().partition("=") for line in stream if line.startswith("NCCL_")]
            settings.update({name: value for name, _, value in pairs})
    return settings


def find_program(name: str) -> Optional[str]:
    # An interpreter that is run in place has not had its environment activated.
    return shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)


def versions() -> Json:
    """What can be told without touching CUDA."""
    importlib.import_module("torch.cuda.nccl")
    observed: Json = {"torch": str(torch.__version__), "cuda": torch.version.cuda}
    observed.update(loaded_nccl(), python=platform.python_version(), nccl_conf=nccl_config(), libraries=libraries())
    observed["env"] = {k: v for k, v in sorted(os.environ.items()) if k.startswith(RECORDED_PREFIXES)}
    return observed


def observe(kind: str) -> Json:
    if not dist.is_available():
        raise RuntimeError("this torch was built without torch.distributed")
    if kind == "cuda" and not dist.is_nccl_available():
        raise RuntimeError("this torch was built without NCCL")
    observed = versions()
    if kind == "cuda":
        observed.update(device.describe_gpus(), libraries=libraries())
    observed.update(fabric=fabric.describe(), driver=fabric.driver(), interface=network.main_interface())
    binaries = find_binaries(find_program, nccl_files())
    launchers = ("torch.distributed.run", "torch.distributed.launch")
    features = {
        "gpus": len(observed.get("gpu_names", ())),
        # A variable that NCCL does not know is ignored in silence, so only its version can tell.
        "can_share_gpu": tuple(map(int, (observed["nccl_loaded"] or "0").split("."))) >= (2, 5, 6),
        "device_id": device.accepts(dist.init_process_group, "device_id"),
        "torchrun": next(filter(importlib.util.find_spec, launchers), None),
        "mpirun": find_program("mpirun"),
        "horovod": importlib.util.find_spec("horovod") is not None,
        "bridge": network.local_bridge(),
        "test_link": TEST_LINK in network.interfaces() and os.geteuid() == 0,
        "nccl_tests": binaries,
        "free_bytes": device.least_free_bytes() if kind == "cuda" and binaries else 0,
    }
    return {"observed": observed, "features": features}


def main(kind: str, path: str) -> int:
    try:
        result = observe(kind)
    except Exception as error:
        traceback.print_exc()
        result = {"broken": f"{type(error).__name__}: {error}"}
    events.publish(path, result)
    return 0
