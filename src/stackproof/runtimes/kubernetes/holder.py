"""The first Job of a run, which only waits. Where its pods land are the run's nodes, and it shows their GPUs."""

import contextlib
import shlex
import threading
from collections.abc import Callable
from dataclasses import replace

from stackproof.accelerators import choice, nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.config import Config
from stackproof.errors import BrokenStack
from stackproof.runtimes import any_node
from stackproof.runtimes.kubernetes.gang import Gang, halting
from stackproof.runtimes.kubernetes.manifests import CONTAINER, FOLDER, Wanted
from stackproof.runtimes.kubernetes.namespace import Namespace, NoAnswer, Refused
from stackproof.runtimes.kubernetes.pods import Pod
from stackproof.system import interrupts

_WORKED = "stackproof-worked"


class Holder:
    def __init__(self, namespace: Namespace, config: Config, wanted: Wanted) -> None:
        self._namespace = namespace
        self._gang = Gang(namespace, config, replace(wanted, entrypoint=[]))
        self._released = threading.Event()

    def _keep_alive(self, pod: Pod) -> None:
        """Keep the pod alive until the release. It ends after a lease of silence, so as not to outlive a killed run."""
        while not self._released.wait(self._namespace.lease_s / 4):
            with contextlib.suppress(NoAnswer, Refused):
                self._namespace.output_of(pod.name, CONTAINER, f": > {FOLDER}/beat")

    def take(self, say: Callable[[str], None]) -> list[str]:
        """Wait for the nodes, and return their names."""
        with interrupts.deferred():
            self._gang.create()
        self._gang.wait_until_started(
            lambda pod: threading.Thread(target=self._keep_alive, args=(pod,), daemon=True).start(), say
        )
        for pod in self._gang.started.values():
            if pod.has_ended:
                raise BrokenStack(f"its pod on node {pod.node} cannot run `sh`: {pod.ending}")
        return sorted(self._gang.started)

    def run(self, node: str, *command: str) -> tuple[str, bool]:
        """Run a command on a node. Return its output, and whether it worked."""
        script = f"{nvidia.FIND_MOUNTED_DRIVER}{shlex.join(command)} && echo {_WORKED}"
        with halting():
            printed = self._namespace.output_of(self._gang.started[node].name, CONTAINER, script)
        output, mark, _ = printed.partition(_WORKED)
        return output, bool(mark)

    def gpus(self, node: str) -> list[Gpu]:
        def run(command: list[str]) -> str:
            output, worked = self.run(node, *command)
            if not worked:
                nvidia.refuse_lost(output)
                raise nvidia.SmiError(f"{nvidia.SMI} failed: {' '.join(output.split())[-400:]}")
            return output

        gpus, problem = any_node.list_gpus(run)
        if not gpus:
            fix = "Check the device plugin and the pod's runtime class, or pass --device cpu."
            raise nvidia.NoUsableGpu(f"A pod has no usable GPU on node {node}: {problem}.", fix)
        choice.refuse_unfit(gpus)
        # A later pod may be given other cards of the node. Each numbers its own from 0, which CUDA takes for a name.
        return [replace(gpu, uuid=str(gpu.index)) for gpu in gpus]

    def release(self) -> None:
        if not self._released.is_set():
            self._released.set()
            with interrupts.deferred():
                self._gang.delete()
