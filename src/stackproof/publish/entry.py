"""entry.json: what the site's front page needs of one run."""

import shlex

from pydantic import BaseModel

from stackproof.judge import traits
from stackproof.judge.enums import Verdict
from stackproof.report.figures import overview
from stackproof.report.summary import Stack, Summary
from stackproof.store import Manifest
from stackproof_suites.protocol import Phase


class StackEntry(BaseModel):
    """One stack's verdict, and its points in the trends."""

    name: str
    verdict: Verdict
    baseline: bool
    accepted: bool
    label: str
    all_reduce: dict[int, tuple[float, float | None]]  # by size: the time in microseconds, and the bus bandwidth
    setting: str | None
    startup_s: float | None


class Entry(BaseModel):
    """One published run."""

    id: str
    started: str
    kind: str  # the command that made it
    host: str | None
    hardware: str
    gpu_tested: bool
    redacted: bool
    stacks: list[StackEntry]
    command: str | None  # of a watched job
    driver: str | None
    kernel: str | None
    stackproof_version: str | None

    @property
    def has_trends(self) -> bool:
        """Tell whether the run's figures were measured on its own host, at its own time."""
        return self.kind == "matrix"


def _startup_s(manifest: Manifest, summary: Summary, stack: str) -> float | None:
    start = traits.plain_start(manifest)
    for check in summary.checks:
        if check.stack == stack and check.check == start:
            return sum(seconds for phase, seconds in check.phases_s.items() if phase is not Phase.IMPORT) or None
    return None


def _stack(manifest: Manifest, summary: Summary, stack: Stack) -> StackEntry:
    sweep = overview.main_sweep(manifest, summary.measurements, stack.name)
    if sweep and sweep.series.check != traits.main_benchmark(manifest):
        sweep = None
    return StackEntry(
        name=stack.name,
        verdict=stack.verdict,
        baseline=stack.baseline,
        accepted=stack.accepted,
        label=stack.label,
        all_reduce=dict(sweep.by_size) if sweep else {},
        setting=f"{sweep.series.ranks} ranks, {sweep.series.dtype}, {sweep.series.mode}" if sweep else None,
        startup_s=_startup_s(manifest, summary, stack.name),
    )


def _hardware(manifest: Manifest, summary: Summary) -> str:
    text = "CPU with Gloo" if manifest.device == "cpu" else "GPUs"
    if gpus := manifest.host.gpus:
        text = f"{len(gpus)} x {gpus[0].name}"
    if summary.nodes:
        text = f"{len(summary.nodes)} nodes of {text}"
    return f"{text}, shared" if manifest.shared_gpu else text


def entry_of(manifest: Manifest, summary: Summary, redacted: bool) -> Entry:
    return Entry(
        id=manifest.id,
        started=manifest.started,
        kind=summary.kind,
        host=manifest.host.name,
        hardware=_hardware(manifest, summary),
        gpu_tested=summary.gpu_tested,
        redacted=redacted,
        stacks=[_stack(manifest, summary, stack) for stack in summary.stacks],
        command=shlex.join(manifest.command) if summary.kind == "watch" else None,
        driver=manifest.host.gpus[0].driver if manifest.host.gpus else None,
        kernel=manifest.host.kernel,
        stackproof_version=manifest.stackproof_version,
    )
