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
    """No stack can run without the API."""
    try:
        yield
    except NoAnswer as error:
        raise Halted(str(error)) from None
    except Refused as error:
        raise Halted(f"Kubernetes refuses: {error}") from None


class Gang:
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
        why = pods.last_warning(self._namespace.events(pod.name)) or pod.waits_for
        reason = pod.waits_for.partition(":")[0]
        text = f"its pod does not start on node {pod.node} ({reason}): {why.removeprefix('Failed: ')}"
        return children.build_failure(text) if pod.lacks_its_image and not self.started else HarnessFault(text)

    def _refuse_a_nodes_fault(self, pod: Pod) -> None:
        """What lies in the image is left for later, as the stack may yet start without its entrypoint."""
        if pod.start_error:
            what = f"its pod does not start on node {pod.node}"
            error = does_not_start(what, pod.start_error, bool(self._wanted.gpus))
            if isinstance(error, HarnessFault):
                raise error

    def _waiting_for(self, found: list[Pod]) -> str:
        for pod in found:
            if not pod.has_started:
                warning = pod.node and pods.last_warning(self._namespace.events(pod.name))
                return warning or pod.waits_for
        events = self._namespace.events(self.name)
        if events and events[-1].get("reason") == "Suspended":
            return "Suspended: the Job waits in its queue"
        return pods.last_warning(events) or "the Job has no pods yet"

    def _given_up(self, found: list[Pod]) -> Halted:
        why, wait = self._waiting_for(found), self._config.kubernetes.wait
        if lost := [node for node in self._wanted.nodes if node not in self.started]:
            return Halted(
                f"Node {', '.join(lost)} was lost between turns, and nothing is compared across other nodes. "
                f"It took no pod for {wait}: {why}"
            )
        return Halted(f"Only {len(self.started)} of {self._count} pods started within {wait}: {why}")

    def _look(self, when_started: Callable[[Pod], None]) -> list[Pod]:
        found = self._pods()
        if trouble := self._trouble_among(found):
            raise Halted(trouble)
        for pod in found:
            self._refuse_a_nodes_fault(pod)
            if pod.has_started and pod.node and pod.node not in self.started:
                self.started[pod.node] = pod
                when_started(pod)
        # One that has ended frees its node for the next, and then some node would never get one.
        ended = [pod for pod in found if pod.has_ended]
        if ended and len(self.started) < self._count and sum(pod.has_started for pod in found) == self._count:
            said = self._namespace.log(ended[0].name, manifests.CONTAINER).decode(errors="replace")
            raise BrokenStack(f"its pods end at once: {ended[0].ending or ' '.join(said.split())[-400:]}")
        for pod in found:
            if pod.cannot_start:
                raise self._failure_to_start(pod)
        return found

    def wait_until_started(self, when_started: Callable[[Pod], None], say: Callable[[str], None]) -> None:
        """`when_started` is called for each pod at once, since it waits for only a lease."""
        began = said_at = time.monotonic()
        with halting():
            while True:
                found = self._look(when_started)
                if len(self.started) == self._count:
                    return
                if time.monotonic() - began > units.parse_seconds(self._config.kubernetes.wait):
                    raise self._given_up(found)
                if time.monotonic() - said_at > EXPLAIN_EVERY_S:
                    said_at = time.monotonic()
                    say(f"waiting for Kubernetes: {self._waiting_for(found)}")
                time.sleep(self._poll_s if time.monotonic() - began < 30 else 5 * self._poll_s)

    def _trouble_among(self, found: list[Pod]) -> str | None:
        names = {pod.name for pod in found}
        gone = (pods.loss(pod, "it was deleted") for pod in self.started.values() if pod.name not in names)
        trouble = next(filter(None, (pod.trouble for pod in found)), None) or next(gone, None)
        # The Job's deadline ends its pods by deleting them.
        ended = trouble and pods.last_warning(self._namespace.events(self.name))
        return f"{trouble} ({ended})" if ended and ended.startswith("DeadlineExceeded") else trouble

    def trouble(self) -> str | None:
        try:
            return self._trouble_among(self._pods())
        except (NoAnswer, Refused) as error:
            return str(error)

    def delete(self) -> None:
        """If the API is out of reach, the pods end with their lease and the Job with its time to live."""
        with contextlib.suppress(NoAnswer, Refused):
            self._namespace.delete_job(self.name)
            limit = time.monotonic() + GONE_LIMIT_S
            while self._pods(patient=False) and time.monotonic() < limit:
                time.sleep(self._poll_s)
