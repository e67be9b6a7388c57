"""What a pod's status says, in Kubernetes' own words."""

from dataclasses import dataclass

from stackproof.errors import HarnessFault
from stackproof.runtimes.kubernetes.manifests import CONTAINER
from stackproof.store import Json

# The kubelet would go on trying, but a second try seldom differs. These are its reasons after a first one.
_NO_IMAGE = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError")
_NO_CONTAINER = ("CreateContainerConfigError", "CreateContainerError")
_START_ERRORS = ("StartError", "ContainerCannotRun")
_OWN_ENDS = ("Completed", "Error", *_START_ERRORS)


def _describe(part: Json) -> str:
    """Join the reason and the message of a state, a condition or an event."""
    message = " ".join((part.get("message") or "").split())
    pieces = [piece for piece in (part.get("reason"), message) if piece]
    return ": ".join(pieces).rstrip(".")


@dataclass(frozen=True)
class Pod:
    raw: Json

    @property
    def name(self) -> str:
        return str(self.raw["metadata"]["name"])

    @property
    def node(self) -> str | None:
        return self.raw["spec"].get("nodeName") or None

    @property
    def address(self) -> str:
        return str(self._status.get("podIP", ""))

    @property
    def image_id(self) -> str:
        return str(self._container.get("imageID", ""))

    @property
    def digest(self) -> str:
        """Return the registry's digest of the pod's image. An image that was loaded from a file has none."""
        return self.image_id.partition("@")[2]

    @property
    def _status(self) -> Json:
        return dict(self.raw.get("status") or {})

    @property
    def _container(self) -> Json:
        return next((status for status in self._status.get("containerStatuses", []) if status["name"] == CONTAINER), {})

    def _state(self, kind: str) -> Json | None:
        state: Json | None = self._container.get("state", {}).get(kind)
        return state

    def _condition(self, kind: str, status: str) -> Json | None:
        conditions = self._status.get("conditions", [])
        return next((entry for entry in conditions if (entry["type"], entry["status"]) == (kind, status)), None)

    @property
    def has_started(self) -> bool:
        return self.has_ended or (self._state("running") is not None and bool(self.address))

    @property
    def has_ended(self) -> bool:
        return self._state("terminated") is not None or self._status.get("phase") in ("Succeeded", "Failed")

    @property
    def ending(self) -> str:
        """Say why the container could not run its command, if that is so."""
        ended = self._state("terminated") or {}
        return _describe(ended) if ended.get("message") else ""

    @property
    def start_error(self) -> str:
        """Return what the node's engine said, if it could not start the container."""
        return self.ending if (self._state("terminated") or {}).get("reason") in _START_ERRORS else ""

    @property
    def lacks_its_image(self) -> bool:
        return (self._state("waiting") or {}).get("reason") in _NO_IMAGE

    @property
    def cannot_start(self) -> bool:
        return self.lacks_its_image or (self._state("waiting") or {}).get("reason") in _NO_CONTAINER

    @property
    def waits_for(self) -> str:
        return _describe(self._condition("PodScheduled", "False") or self._state("waiting") or {"reason": "Pending"})

    @property
    def trouble(self) -> str | None:
        """Say what the cluster has done to the pod, if anything. A pod that ends by itself is in no trouble."""
        ended = self._state("terminated") or {}
        why = None
        if self._status.get("reason"):  # such as Evicted
            why = _describe(self._status)
        elif disrupted := self._condition("DisruptionTarget", "True"):
            why = _describe(disrupted)
        elif self.raw["metadata"].get("deletionTimestamp"):
            why = "it was deleted"
        elif ended and ended.get("reason") not in _OWN_ENDS:  # such as OOMKilled
            why = _describe(ended)
        return why and loss(self, why)


def loss(pod: Pod, why: str) -> str:
    return f"Pod {pod.name}{f' on node {pod.node}' if pod.node else ''} was lost: {why}"


def require_one_image(image: str, pods: list[Pod]) -> None:
    """Raise HarnessFault if the nodes' images differ. A node keeps what it first pulled under a tag."""
    nodes = {pod.digest: str(pod.node) for pod in pods if pod.digest}
    if len(nodes) > 1 and "@" not in image:
        raise HarnessFault(f"{' and '.join(nodes.values())} have different images as {image}. Name it by its digest")


def fullest_warning(events: list[Json]) -> str:
    """Describe the warning with the longest message, and of those the latest."""
    warnings = [event for event in events if event.get("type") == "Warning"]
    if not warnings:
        return ""
    return _describe(max(reversed(warnings), key=lambda event: len(event.get("message") or "")))
