"""One Job, from its creation until its pods have gone."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator

from stackproof.config import Config
from stackproof.errors import BrokenStack, Halted, HarnessFault
from stackproof.runtimes.any_container import does_not_start
from stackproof.runtimes.kubernetes import manifests, pods
from stackproof.runtimes.kubernetes.manifests import Wanted
from stackproof.runtimes.kubernetes.namespace import Namespace, NoAnswer, Refused
from stackproof.runtimes.kubernetes.pods import Pod
from stackproof.system import children, units

GONE_LIMIT_S = 3 * manifests.GRACE_S  # a pod on a node that is lost stays listed
EXPLAIN_EVERY_S = 3.0


@contextlib.contextmanager
def halting() -> Iterator[None]:
    """Turn a failure of the API into Halted, since no stack can run without the API."""
    try:
        yield
    except NoAnswer as error:
        raise Halted(str(error)) from None
    except Refused as error:
        raise Halted(f"Kubernetes refuses: {error}") from None


class Gang:
    """A Job whose pods, one on each node, must all start before any is of use."""

    def __init__(self, namespace: Namespace, config: Config, wanted: Wanted) -> None:
        self.name = f"stackproof-{secrets.token_hex(5)}"
        self.started: dict[str, Pod] = {}  # by node
        self._namespace = namespace
        self._config = config
        self._wanted = wanted
        self._count = config.kubernetes.nodes
        self._poll_s = 0.2 + self._count / 100
        self._selector = f"{manifests.JOB_LABEL}={self.name}"

    def create(self) -> None:
        with halting():
            self._namespace.create_job(manifests.job(self._config, self._wanted, self.name))

    def _pods(self, patient: bool = True) -> list[Pod]:
        return [Pod(raw) for raw in self._namespace.pods(self._selector, patient)]

    def _failure_to_start(self, pod: Pod) -> Exception:
        # Behind a back-off, only the events still have the registry's own answer.
        why = pods.fullest_warning(self._namespace.events(pod.name)) or pod.waits_for
        reason = pod.waits_for.partition(":")[0]
        text = f"its pod does not start on node {pod.node} ({reason}): {why.removeprefix('Failed: ')}"
        return children.build_failure(text) if pod.lacks_its_image and not self.started else HarnessFault(text)

    def _refuse_a_nodes_fault(self, pod: Pod) -> None:
        """Raise HarnessFault if the node cannot start the pod.

        A fault of the image is left for later, as the stack may yet start without its entrypoint.
        """
        if pod.start_error:
            what = f"its pod does not start on node {pod.node}"
            error = does_not_start(what, pod.start_error, bool(self._wanted.gpus))
            if isinstance(error, HarnessFault):
                raise error

    def _waiting_for(self, listed: list[Pod]) -> str:
        for pod in listed:
            if not pod.has_started:
                warning = pod.node and pods.fullest_warning(self._namespace.events(pod.name))
                return warning or pod.waits_for
        events = self._namespace.events(self.name)
        if events and events[-1].get("reason") == "Suspended":
            return "Suspended: the Job waits in its queue"
        return pods.fullest_warning(events) or "the Job has no pods yet"

    def _given_up(self, listed: list[Pod]) -> Halted:
        why, wait = self._waiting_for(listed), self._config.kubernetes.wait
        if lost := [node for node in self._wanted.nodes if node not in self.started]:
            return Halted(
                f"Node {', '.join(lost)} was lost between turns, and nothing is compared across other nodes. "
                f"It took no pod for {wait}: {why}"
            )
        return Halted(f"Only {len(self.started)} of {self._count} pods started within {wait}: {why}")

    def _check_pods(self, when_started: Callable[[Pod], None]) -> list[Pod]:
        """List the pods, note those that have started, and raise an error if the rest never will."""
        listed = self._pods()
        if trouble := self._trouble_among(listed):
            raise Halted(trouble)
        for pod in listed:
            self._refuse_a_nodes_fault(pod)
            if pod.has_started and pod.node and pod.node not in self.started:
                self.started[pod.node] = pod
                when_started(pod)
        # A pod that has ended frees its node for the next pod, so that some other node would never get a pod.
        ended = [pod for pod in listed if pod.has_ended]
        all_have_started = sum(pod.has_started for pod in listed) == self._count
        if ended and all_have_started and len(self.started) < self._count:
            output = self._namespace.log(ended[0].name, manifests.CONTAINER).decode(errors="replace")
            raise BrokenStack(f"its pods end at once: {ended[0].ending or ' '.join(output.split())[-400:]}")
        for pod in listed:
            if pod.cannot_start:
                raise self._failure_to_start(pod)
        return listed

    def wait_until_started(self, when_started: Callable[[Pod], None], say: Callable[[str], None]) -> None:
        """Wait for all pods. `when_started` is called as each starts, since a pod waits only a lease for the host."""
        began = explained_at = time.monotonic()
        with halting():
            while True:
                listed = self._check_pods(when_started)
                if len(self.started) == self._count:
                    return
                if time.monotonic() - began > units.parse_seconds(self._config.kubernetes.wait):
                    raise self._given_up(listed)
                if time.monotonic() - explained_at > EXPLAIN_EVERY_S:
                    explained_at = time.monotonic()
                    say(f"waiting for Kubernetes: {self._waiting_for(listed)}")
                time.sleep(self._poll_s if time.monotonic() - began < 30 else 5 * self._poll_s)

    def _first_loss(self, listed: list[Pod]) -> str | None:
        for pod in listed:
            if pod.trouble:
                return pod.trouble
        names = {pod.name for pod in listed}
        for pod in self.started.values():
            if pod.name not in names:
                return pods.loss(pod, "it was deleted")
        return None

    def _trouble_among(self, listed: list[Pod]) -> str | None:
        loss = self._first_loss(listed)
        if not loss:
            return None
        # The Job's deadline ends its pods by deleting them.
        warning = pods.fullest_warning(self._namespace.events(self.name))
        return f"{loss} ({warning})" if warning.startswith("DeadlineExceeded") else loss

    def trouble(self) -> str | None:
        try:
            return self._trouble_among(self._pods())
        except (NoAnswer, Refused) as error:
            return str(error)

    def delete(self) -> None:
        """Delete the Job.

        If the API is out of reach, the pods end with their lease and the Job with its time to live.
        """
        with contextlib.suppress(NoAnswer, Refused):
            self._namespace.delete_job(self.name)
            limit = time.monotonic() + GONE_LIMIT_S
            while self._pods(patient=False) and time.monotonic() < limit:
                time.sleep(self._poll_s)
