"""The Job that gives a stack one pod on each node. It holds none of the stack's variables, which come by the stream."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stackproof.accelerators import nvidia
from stackproof.config import Config
from stackproof.errors import UsageError
from stackproof.runtimes import mounts
from stackproof.runtimes.any_node import ENTERED
from stackproof.store import Json
from stackproof.system import owner, redact, units

CONTAINER = "stack"
FOLDER = "/stackproof"
GPU = "nvidia.com/gpu"
OURS = {"app.kubernetes.io/managed-by": "stackproof"}
OWNER_LABEL = "stackproof/owner"
JOB_LABEL = "stackproof/job"
GRACE_S = 5
# A pod's first command waits for a script from the host, and ends if it hears nothing for a lease. It has no `$(`,
# which Kubernetes would take for one of its variables.
_WAIT = f"""echo {ENTERED}; trap 'exit 0' TERM; idle=
until [ -e {FOLDER}/start ]; do
  [ -e {FOLDER}/beat ] && rm -f {FOLDER}/beat && idle=
  idle=$idle.
  [ ${{#idle}} -gt {{ticks}} ] && echo stackproof did not reach this pod && exit 0
  sleep 0.2
done
: > {FOLDER}/started; IFS= read -r line < {FOLDER}/start; rm -f {FOLDER}/start; eval "$line"
"""


@dataclass(frozen=True)
class Wanted:
    """What differs between the Jobs of a run."""

    image: str
    gpus: int
    nodes: Sequence[str] = ()  # once they are known
    entrypoint: Sequence[str] | None = None  # in place of the image's
    shm_size: str | None = None


def ours() -> str:
    """Return the selector for all that this user's runs have made."""
    return f"{OWNER_LABEL}={owner.name()}"


def exclusive_resources(config: Config, gpus: int) -> dict[str, str]:
    """Return what each pod asks for, and so keeps from the pods of other stacks."""
    settings = config.kubernetes
    return ({GPU: str(gpus)} if gpus else {}) | settings.rdma | settings.resources


def _volumes(config: Config, shm_size: str | None) -> Iterator[tuple[Json, Json]]:
    """Yield each volume of a pod with its mount."""
    shm = {"medium": "Memory", "sizeLimit": str(units.parse_bytes(shm_size or config.container.shm_size))}
    yield {"name": "shm", "emptyDir": shm}, {"name": "shm", "mountPath": "/dev/shm"}
    yield {"name": "stackproof", "emptyDir": {"medium": "Memory"}}, {"name": "stackproof", "mountPath": FOLDER}
    for number, mount in enumerate(map(mounts.parse, config.container.mounts)):
        name = f"mount-{number}"
        mounted = {"name": name, "mountPath": mount.target, "readOnly": "ro" in mount.modes}
        yield {"name": name, "hostPath": {"path": mount.source}}, mounted


def _container(config: Config, wanted: Wanted) -> Json:
    ticks = math.ceil(units.parse_seconds(config.kubernetes.lease) / 0.2)
    words = ["sh", "-c", _WAIT.replace("{ticks}", str(ticks))]
    container: Json = {"name": CONTAINER, "image": wanted.image}
    # With `args` alone, the image's own entrypoint runs first.
    if wanted.entrypoint is None:
        container["args"] = words
    else:
        container["command"] = [*wanted.entrypoint, *words]
    env = nvidia.container_environment(bool(wanted.gpus))
    container["env"] = [{"name": name, "value": value} for name, value in env.items()]
    container["resources"] = {"limits": exclusive_resources(config, wanted.gpus)}
    container["volumeMounts"] = [mount for _, mount in _volumes(config, wanted.shm_size)]
    if config.kubernetes.rdma:  # RDMA needs to pin memory
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    return {key: value for key, value in container.items() if value}


def _pod(config: Config, wanted: Wanted, name: str) -> Json:
    settings = config.kubernetes
    apart = {"labelSelector": {"matchLabels": {JOB_LABEL: name}}, "topologyKey": "kubernetes.io/hostname"}
    optional = {
        "nodeSelector": settings.node_selector,
        "tolerations": settings.tolerations,
        "serviceAccountName": settings.service_account,
        "imagePullSecrets": [{"name": secret} for secret in settings.pull_secrets],
        "hostNetwork": settings.host_network,
        "dnsPolicy": settings.host_network and "ClusterFirstWithHostNet",
        "hostIPC": config.container.ipc == "host",
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": GRACE_S,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        **{key: value for key, value in optional.items() if value},
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}},
        "containers": [_container(config, wanted)],
        "volumes": [volume for volume, _ in _volumes(config, wanted.shm_size)],
    }


def _is_named(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) and "name" in item for item in items)


def patched(base: Any, patch: Any) -> Any:
    """Apply a patch. Tables are merged, and so are list items of the same name. Anything else is replaced."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: patched(base.get(key), value) for key, value in patch.items()}
    if patch and _is_named(base) and _is_named(patch):
        changes = {str(item["name"]): item for item in patch}
        return [patched(item, changes.pop(item["name"], {})) for item in base] + list(changes.values())
    return patch


def _pinned(nodes: Sequence[str]) -> Json:
    """Return the patch that keeps a Job to these nodes. The scheduler still places it, so queues and quotas apply."""
    # A term takes only one name.
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]} for node in nodes]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    return {"spec": {"template": {"spec": {"affinity": affinity}}}}


def job(config: Config, wanted: Wanted, name: str) -> Json:
    settings = config.kubernetes
    labels = settings.labels | OURS | {OWNER_LABEL: owner.name(), JOB_LABEL: name}
    spec = {
        "completionMode": "Indexed",
        "completions": settings.nodes,
        "parallelism": settings.nodes,
        "backoffLimitPerIndex": 0,  # a pod that fails is not replaced, and leaves the others to say what they saw
        "activeDeadlineSeconds": math.ceil(units.parse_seconds(settings.deadline)),
        "ttlSecondsAfterFinished": math.ceil(units.parse_seconds(settings.lease)),
        "template": {"metadata": {"labels": dict(labels)}, "spec": _pod(config, wanted, name)},
    }
    manifest: Json = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": spec,
    }
    manifest = patched(manifest, settings.patch)
    if wanted.nodes:
        manifest = patched(manifest, _pinned(wanted.nodes))
    return dict(manifest)


def _settings_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text in a part of a manifest, with the name that it is set under, or "" if it has none."""
    if key in ("annotations", "labels") and isinstance(value, dict):
        # A name with a prefix is some controller's, and says where a secret is, as Vault's do.
        yield from (("" if "/" in name else name, str(item)) for name, item in value.items())
    elif key in ("command", "args") and isinstance(value, list):
        yield "", shlex.join(map(str, value))
    elif isinstance(value, dict):
        for field, item in value.items():
            if field == "value":
                yield str(value.get("name", field)), str(item)
            else:
                yield from _settings_in(item, field)
    elif isinstance(value, list):
        for item in value:
            yield from _settings_in(item)
    else:
        yield "", str(value)


def check(config: Config) -> None:
    """Raise UsageError for settings that would put a secret into a manifest, or that Kubernetes cannot take."""
    settings = config.kubernetes
    others = {"labels": settings.labels, "tolerations": settings.tolerations, "command": config.container.entrypoint}
    for name, value in _settings_in([settings.patch, others]):
        if redact.masked({name: value})[name] != value:
            raise UsageError(
                f"The config holds a secret{f' in {name}' if name else ''}, which others could read in its pods. "
                "Set it under [env], which never reaches a manifest, or take it from a Secret with valueFrom."
            )
    if config.container.devices:
        raise UsageError("A pod cannot take [container] devices. Ask for them under [kubernetes] rdma or resources.")
    if GPU in settings.resources:
        raise UsageError(f"[kubernetes] resources has {GPU}. Give that as gpus_per_node.")
