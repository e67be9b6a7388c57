"""Takes a `matrix` from its options to a stored run: on this host or on Slurm, new or resumed."""

import math
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from stackproof import doctor, store
from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.cli import dry_run, output
from stackproof.cli.order import Order
from stackproof.doctor import gpus as on_gpus
from stackproof.errors import BrokenStack, UsageError
from stackproof.planning.settings import Settings
from stackproof.report import summary
from stackproof.run import manifest as manifests
from stackproof.run import matrix, resume
from stackproof.runtimes import choose
from stackproof.runtimes.slurm import allocation, engines, node_probe
from stackproof.stacks.config import Config
from stackproof.stacks.select import select
from stackproof.store import Manifest, Note, Run
from stackproof.store.writer import RunWriter
from stackproof.system import locks
from stackproof.system.progress import Progress
from stackproof.system.redact import Redactor

SLURM_KEYS = ("nodes", "partition", "account", "time", "gpus_per_node", "container")
SPARE_MINUTES = 15


def configured(order: Order, config: Config) -> Config:
    """The options win over the file."""
    config.base_image = order.base_image or config.base_image
    config.container = config.container.model_copy(update={"network": order.network or config.container.network})
    given = {key: value for key in SLURM_KEYS if (value := getattr(order, key))}
    if (given or order.slurm_option) and order.runtime != "slurm":
        raise UsageError(f"--{next(iter(given), 'slurm_option').replace('_', '-')} is for Slurm. Add --runtime slurm.")
    if order.gpus and order.runtime == "slurm":
        raise UsageError("Slurm chooses the GPUs. Leave out --gpus, and say how many with --gpus-per-node.")
    options = list(dict.fromkeys([*config.slurm.options, *(order.slurm_option or [])]))
    config.slurm = config.slurm.model_copy(update=given | {"options": options})
    return config


def _expected_gpus(order: Order, config: Config) -> list[Gpu]:
    """Before there is an allocation, only the request tells."""
    count = (config.slurm.gpus_per_node or "").rpartition(":")[2]
    count = count if count.isdigit() else "8" if order.device == "cuda" else "0"
    return [Gpu(index, "", "", "0", 0, 0) for index in range(int(count) * (order.device != "cpu"))]


class Conductor:
    def __init__(self, named: list[str], order: Order, config: Config, earlier: Run | None) -> None:
        self._order, self._config, self._earlier = order, configured(order, config), earlier
        self._on_slurm = order.runtime == "slurm"
        gpus = _expected_gpus(order, config) if self._on_slurm else nvidia.choose(order.device, order.gpus)
        nodes = allocation.node_count(config.slurm) if self._on_slurm else 1
        self._settings = order.settings(gpus, nodes)
        known = [] if self._on_slurm else self._settings.gpus
        self._selection = resume.selection(earlier.manifest) if earlier else select(named, config, known, order.control)
        seconds = len(self._selection.stacks) * (self._settings.budget_s + self._settings.experiment_budget_s)
        minutes = math.ceil(seconds / 60) + SPARE_MINUTES
        self._choice = choose.choose(self._selection.stacks, order.runtime, config, minutes=minutes)
        envs = [each.env for each in self._selection.stacks] + [each.env for each in self._settings.tries]
        self._redactor = Redactor([{"index": config.torch_index or ""}, *envs])
        self._progress = Progress(self._redactor)

    def _manifest(self, settings: Settings) -> Manifest:
        manifest = manifests.for_matrix(self._selection, settings, self._order.strict)
        manifest.accepted, manifest.options = self._config.accept, self._order.repeated(settings.device)
        manifest.order, manifest.config = self._order.model_dump(), self._config.model_dump(mode="json")
        if slurm := self._choice.slurm:
            manifest.host["nodes"] = [node.name for node in slurm.nodes]
        return manifest

    def preview(self, as_json: bool) -> None:
        unknown = self._on_slurm and self._order.device == "auto"
        warning = None if unknown else summary.warning(self._manifest(self._settings))
        dry_run.show(self._selection, self._choice, self._settings, warning, self._redactor, as_json)
        choose.check_disk(self._choice.needs)

    def _take_the_hardware(self, held: ExitStack) -> Settings:
        if not (slurm := self._choice.slurm):
            held.enter_context(locks.on_gpus(self._settings.gpus, self._progress))
            if self._settings.gpus and not self._order.allow_busy:
                nvidia.refuse_busy(self._settings.gpus)
            return self._settings
        allocation.require_slurm()
        engines.require(self._config.slurm.container)
        with self._progress.live():
            for stack in self._selection.stacks:
                with suppress(BrokenStack):  # the run records it
                    matrix.prepare(stack, slurm, self._progress, [])
            held.enter_context(slurm.allocation.held(self._progress))
            return self._order.settings(node_probe.gpus(slurm, self._order.device), len(slurm.nodes))

    def _examine(self, settings: Settings) -> list[store.Json]:
        stacks, gpu_line = self._selection.stacks, on_gpus.found(settings.gpus)
        if self._on_slurm:  # the rest would describe the login node
            lines = [gpu_line, *doctor.examine_stacks(stacks, settings.gpus)]
        else:
            lines = doctor.examine(stacks, self._config, settings.gpus, self._choice, gpu_line)
        found: list[store.Json] = self._redactor.data([asdict(line) for line in lines])
        worrying = [line for line in found if line["status"] in ("warning", "failure") and line["check"] != "gpus"]
        output.print_doctor(self._progress.console, worrying)
        return found

    def run(self, results: Path) -> Run:
        choose.check_disk(self._choice.needs)
        with ExitStack() as held:
            settings = self._take_the_hardware(held)
            manifest = self._manifest(settings)
            if warning := summary.warning(manifest):
                self._progress.say(warning, "bold yellow")
            manifest.doctor = self._examine(settings)
            if self._earlier:
                resume.refuse_other_hardware(self._earlier.manifest, manifest)
                writer = RunWriter.resuming(self._earlier.folder, self._redactor)
            else:
                writer = RunWriter.new(results, manifest, self._redactor)
            nodes = [f"It ran on {', '.join(manifest.host['nodes'])}."] if self._on_slurm else []
            for text in (self._choice.why, *self._selection.notes, *nodes):
                writer.add(Note(text=text))
            output.say_selection(self._selection, self._choice, self._progress)
            with self._progress.live():
                # On Slurm the GPUs are the job's own, and this host cannot see them.
                allow_busy = self._order.allow_busy or self._on_slurm
                matrix.Matrix(self._selection, self._choice, settings, writer, self._progress).run(allow_busy)
        return writer.run
