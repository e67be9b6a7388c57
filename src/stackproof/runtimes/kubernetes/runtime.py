"""Starts a Job for each stack, with one pod on each of the run's nodes."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

from docker.errors import NotFound

from stackproof.config import Config
from stackproof.errors import BrokenStack, Halted, HarnessFault, UsageError
from stackproof.runtimes import any_node
from stackproof.runtimes.any_container import Entrypoints
from stackproof.runtimes.docker import delivery
from stackproof.runtimes.docker.runtime import DockerRuntime, engine_faults
from stackproof.runtimes.interface import (
    Hardware,
    HardwareRequest,
    Log,
    Need,
    Node,
    Runtime,
    Started,
    StartRequest,
)
from stackproof.runtimes.kubernetes import manifests, pods
from stackproof.runtimes.kubernetes.gang import Gang
from stackproof.runtimes.kubernetes.holder import Holder
from stackproof.runtimes.kubernetes.link import Link, start_line
from stackproof.runtimes.kubernetes.manifests import Wanted
from stackproof.runtimes.kubernetes.namespace import Namespace, NoAnswer, Refused
from stackproof.runtimes.kubernetes.pods import Pod
from stackproof.runtimes.leftover import Leftover
from stackproof.stacks.spec import Stack
from stackproof.store import Json, Prepared
from stackproof.system import locks
from stackproof.system.progress import Progress
from stackproof.transport.stream import LEASE_S, Stream
from stackproof_suites.protocol import Network

ROLE_ADVICE = "Check --context and --namespace, and that you have the Role in docs/kubernetes.md."
_REPOSITORY = re.compile(r"[A-Za-z0-9][\w.-]*(:\d+)?(/[a-z0-9][a-z0-9._-]*)+")


@dataclass
class _Held:
    """What `acquire` finds. A throwaway runtime shares it."""

    namespace: Namespace
    nodes: list[str]
    say: Callable[[str], None]
    images: dict[tuple[str, str], str] = field(default_factory=dict)  # what each name has meant on each node


class KubernetesRuntime(Runtime):
    name = "kubernetes"
    has_queue = True

    def __init__(self, config: Config, throwaway: bool = False) -> None:
        super().__init__(config, throwaway)
        self._settings = config.kubernetes
        self._gpu_count = 0
        self._docker: DockerRuntime | None = None
        self._images: list[str] = []  # of the stacks that have been prepared
        self._entrypoints = Entrypoints(config.container)
        self._gangs: list[Gang] = []
        self._held: _Held | None = None

    def check_command(self, command: str) -> None:
        if command == "build":
            raise UsageError("`build` runs on this host. Leave out --runtime kubernetes: a run pushes what it builds.")
        manifests.check(self.config)

    def find_hardware(self, device: str, gpus: str | None) -> Hardware:
        if gpus:
            raise UsageError("Kubernetes chooses the GPUs. Leave out --gpus, and say how many with --gpus-per-node.")
        if device == "cuda" and not self._settings.gpus_per_node:
            raise UsageError("A pod gets only the GPUs that it asks for. Add --gpus-per-node.")
        expected = any_node.expected_gpus(self._settings.gpus_per_node, device)
        self._gpu_count = len(expected)
        self.one_stack_at_a_time = bool(manifests.exclusive_resources(self.config, self._gpu_count))
        return Hardware(expected, self._settings.nodes, remote=True, own_files=True)

    def place(self, stacks: Sequence[Stack], locked: Mapping[str, Prepared]) -> str:
        any_node.refuse_local_forms(stacks)
        registry = self._settings.registry
        if registry and not _REPOSITORY.fullmatch(registry):
            raise UsageError("--registry is not a repository. Write it like registry.example.com/team/stacks.")
        for stack in stacks:
            if stack.kind == "python":
                raise UsageError(f"{stack.name} is an interpreter, and a pod needs an image. Name it as image:REF.")
            if any_node.is_built(stack) and not registry:
                raise UsageError(f"{stack.name} is built on this host, and the nodes must pull it. Add --registry.")
        if any(map(any_node.is_built, stacks)):
            self._docker = any_node.builder(stacks, self.config, self.throwaway)
        return f"Kubernetes, with a pod on each of {self._settings.nodes} nodes."

    def in_container(self, stack: Stack) -> bool:
        return True

    def needs(self, stack: Stack, lock: Prepared | None = None) -> list[Need]:
        return self._docker.build_needs(stack, lock) if self._docker and any_node.is_built(stack) else []

    def _wanted(self, stack: Stack, image: str, nodes: Sequence[str]) -> Wanted:
        entrypoint = self._entrypoints.override(image)
        return Wanted(image, self._gpu_count, nodes, entrypoint, stack.shm_size)

    def manifests(self, stacks: Sequence[Stack], request: HardwareRequest) -> list[Json]:
        images = [f"{self._settings.registry}:TAG" if any_node.is_built(stack) else stack.ref for stack in stacks]
        nodes = [f"NODE-{number}" for number in range(self._settings.nodes)]
        wanted = [Wanted(images[0], self._gpu_count, request.same_nodes, entrypoint=[])]
        wanted += [self._wanted(stack, image, nodes) for stack, image in zip(stacks, images, strict=True)]
        return [manifests.job(self.config, job, "stackproof-ID") for job in wanted]

    def check_tools(self) -> None:
        self._our_jobs(Namespace(self._settings))

    def _our_jobs(self, namespace: Namespace) -> list[Json]:
        try:
            return namespace.jobs(manifests.ours(), patient=False)
        except (NoAnswer, Refused) as error:
            raise UsageError(f"{error}. {ROLE_ADVICE}") from None

    def _push(self, docker: DockerRuntime, image_id: str, log: Log) -> str:
        tag = f"{self._settings.registry}:{image_id.removeprefix('sha256:')[:16]}"
        with engine_faults():
            try:
                delivery.push(docker.client, image_id, tag, log)
            finally:  # only the name, which would keep the image from `clean`
                with contextlib.suppress(NotFound):
                    docker.client.images.remove(tag)
        return tag

    def prepare(self, stack: Stack, log: Log, lock: Prepared | None = None) -> Prepared:
        prepared = Prepared(runtime=self.name, target=stack.ref)
        if self._docker and any_node.is_built(stack):
            built = self._docker.prepare(stack, log, lock)
            pushed = self._push(self._docker, str(built.image_id), log)
            prepared = built.model_copy(update={"runtime": self.name, "target": pushed})
        self._images.append(prepared.target)
        return prepared

    def _hold(
        self, namespace: Namespace, request: HardwareRequest, progress: Progress, cleanup: contextlib.ExitStack
    ) -> tuple[Holder, list[str]]:
        """Take the nodes with the first image that runs. An image that does not is found broken in its own turn."""
        failures = []
        for image in dict.fromkeys(self._images):
            holder = Holder(namespace, self.config, Wanted(image, self._gpu_count, request.same_nodes))
            cleanup.callback(holder.release)
            try:
                return holder, holder.take(progress.doing)
            except (BrokenStack, HarnessFault) as error:
                failures.append(f"{image}: {error}")
                holder.release()
        raise UsageError(f"No stack can run on the cluster. {'. '.join(failures) or 'None could be built'}.")

    @contextlib.contextmanager
    def acquire(self, request: HardwareRequest, progress: Progress) -> Iterator[Hardware]:
        locks.use_cache()  # or `clean` would take this run's Jobs for leftovers
        namespace = Namespace(self._settings)
        with contextlib.ExitStack() as cleanup:
            with progress.live():
                progress.doing("waiting for Kubernetes")
                holder, nodes = self._hold(namespace, request, progress, cleanup)
                holder.run(nodes[0], "true")  # shows at once if exec is forbidden
                gpus = holder.gpus(nodes[0])[: self._gpu_count] if self._gpu_count else []
            self._held = _Held(namespace, list(request.same_nodes or nodes), progress.doing)
            self.turn.give_way = holder.release
            if not self.one_stack_at_a_time:
                holder.release()
            yield Hardware(gpus, len(nodes), remote=True, own_files=True)

    @property
    def nodes(self) -> Sequence[Node]:
        """Return the nodes without addresses, since each start gives their pods new addresses."""
        return [Node(name, "", "") for name in self._held.nodes] if self._held else []

    def for_throwaways(self) -> "KubernetesRuntime":
        other = KubernetesRuntime(self.config, throwaway=True)
        other._held, other._gpu_count, other.turn = self._held, self._gpu_count, self.turn
        other.one_stack_at_a_time = self.one_stack_at_a_time
        return other

    def _arrive(self, held: _Held, gang: Gang, image: str, links: Mapping[str, Link]) -> list[Node]:
        def begin(pod: Pod) -> None:
            node = str(pod.node)
            if node not in links:
                raise Halted(f"Pod {pod.name} was put on node {node}, which is not one of this run's")
            if pod.image_id and held.images.setdefault((image, node), pod.image_id) != pod.image_id:
                raise HarnessFault(f"{image} has become another image on node {node}. Name it by its digest")
            links[node].begin(pod)

        gang.wait_until_started(begin, held.say)
        pods.require_one_image(image, list(gang.started.values()))
        # A pod's name is known only to itself.
        return [Node(name, gang.started[name].address, "") for name in held.nodes]

    def start(self, request: StartRequest, cleanup: contextlib.ExitStack) -> Started:
        held = self._held
        assert held
        image = request.prepared.target
        wanted = self._wanted(request.stack, image, held.nodes)
        gang = Gang(held.namespace, self.config, wanted)
        cleanup.callback(gang.delete)
        self._gangs.append(gang)
        cleanup.callback(self._gangs.remove, gang)
        gang.create()
        first_line = start_line(request.stack.env, held.namespace.lease_s)
        links: dict[str, Link] = {}

        def open_link(node: str, log: IO[bytes]) -> Link:
            links[node] = Link(held.namespace, first_line, log)
            return links[node]

        openers = [functools.partial(open_link, node) for node in held.nodes]
        stream = Stream(openers, request.setup, cleanup, held.namespace.lease_s + LEASE_S)
        started = Started(stream, stream.alive, Network.HOST if self._settings.host_network else Network.POD)
        started.arrive = functools.partial(self._arrive, held, gang, image, links)
        started.entrypoint = self._entrypoints.to_check(image, lambda: any(link.was_entered for link in links.values()))
        return started

    def trouble(self, stack: Stack) -> str | None:
        return next(filter(None, (gang.trouble() for gang in self._gangs)), None)

    def discard(self) -> None:
        if self._docker:
            self._docker.discard()

    def leftovers(self) -> list[Leftover]:
        namespace = Namespace(self._settings)

        def remove(name: str) -> None:
            try:
                namespace.delete_job(name, patient=False)
            except (NoAnswer, Refused) as error:
                raise OSError(str(error)) from None

        names = [job["metadata"]["name"] for job in self._our_jobs(namespace)]
        return [Leftover("job", f"{namespace.name}/{name}", 0, functools.partial(remove, name)) for name in names]
