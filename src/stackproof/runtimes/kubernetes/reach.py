"""The pods of a job that is already running, for `attach`."""

import functools
from collections import Counter
from collections.abc import Sequence

from natsort import natsorted

from stackproof.config import Kubernetes
from stackproof.errors import UsageError, suggest
from stackproof.runtimes.any_node import Reach, Reached
from stackproof.runtimes.kubernetes.link import Exec
from stackproof.runtimes.kubernetes.manifests import GPU
from stackproof.runtimes.kubernetes.namespace import Namespace, NoAnswer, Refused
from stackproof.runtimes.kubernetes.pods import Pod

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


def _container(pod: Pod, wanted: str | None) -> str:
    """The one that was named, or that has the GPUs, or that kubectl would take."""
    containers = pod.raw["spec"]["containers"]
    names = [each["name"] for each in containers]
    if wanted and wanted not in names:
        raise UsageError(f"Pod {pod.name} has no container {wanted!r}. {suggest(wanted, names)}")
    with_gpus = [each["name"] for each in containers if GPU in each.get("resources", {}).get("limits", {})]
    usual = pod.raw["metadata"].get("annotations", {}).get(_DEFAULT_CONTAINER)
    return str(next(filter(None, [wanted, *with_gpus, usual, *names])))


def _why_not(pod: Pod) -> str:
    """Why a pod is not running, in Kubernetes' own words."""
    status = pod.raw["status"]
    ended = [each["state"].get("terminated", {}).get("reason") for each in status.get("containerStatuses", [])]
    why = pod.trouble or next(filter(None, ended), None) or pod.waits_for
    return f"{why}." if pod.trouble else f"Pod {pod.name} is not running: {why}."


def pods(settings: Kubernetes, selector: str, command: Sequence[str], container: str | None) -> Reach:
    namespace = Namespace(settings)
    try:
        found = [Pod(raw) for raw in namespace.pods(selector, patient=False)]
    except (NoAnswer, Refused) as error:
        raise UsageError(f"The pods cannot be listed: {error}. Check --pods, --context and --namespace.") from None
    running = natsorted((pod for pod in found if pod.raw["status"].get("phase") == "Running"), key=lambda pod: pod.name)
    if not running:
        raise UsageError(
            f"No running pod in the namespace {namespace.name} matches {selector!r}. "
            "Give labels, like job-name=train, as `kubectl get pods --show-labels` shows them."
        )
    sharing = Counter(pod.node for pod in running)
    reached = [
        Reached(
            str(pod.node) if sharing[pod.node] == 1 else f"{pod.node}/{pod.name}",
            functools.partial(Exec, namespace, pod.name, _container(pod, container), command),
        )
        for pod in running
    ]
    return Reach(reached, [_why_not(pod) for pod in found if pod not in running])
