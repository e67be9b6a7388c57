"""index.html: the summary as one self-contained page, with charts and the evidence of failures."""

import base64
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import jinja2
from markupsafe import Markup

from stackproof.judge import traits
from stackproof.judge.enums import FINDINGS, SizeRange, Verdict
from stackproof.report import phrases
from stackproof.report.evidence import FailureEvidence
from stackproof.report.render import charts, findings, grid, loss_chart, palette
from stackproof.report.render.drawing import Panel
from stackproof.report.summary import Check, Comparison, Kernel, Loss, Measurement, Memory, Summary
from stackproof.store import Algorithm, Manifest, Run
from stackproof.system import units
from stackproof_suites.protocol import Phase

MOST_MEASUREMENTS = 600  # a page with more leaves them to the CSV
START_PHASES = (Phase.RENDEZVOUS, Phase.FIRST_COLLECTIVE, Phase.TEARDOWN)
_Row = TypeVar("_Row", Comparison, Measurement)


def _verdict_tone(verdict: Verdict, gpu_tested: bool, accepted: bool) -> str:
    if accepted:
        return "accepted"
    if verdict in FINDINGS:
        return "bad"
    if verdict is not Verdict.PASS:
        return "doubt"
    return "good" if gpu_tested else "plain"


def _loss_panels(summary: Summary, places: dict[str, int]) -> dict[str, list[Panel]]:
    by_check: dict[str, dict[int, Loss]] = {row.check: {} for row in summary.workloads}
    for row in summary.workloads:
        if row.loss:
            by_check[row.check][places[row.stack]] = row.loss
    return {check: loss_chart.panels(by_place) for check, by_place in by_check.items()}


def _algorithm_spans(algorithms: list[Algorithm]) -> list[str]:
    """List each algorithm with the neighbouring sizes at which NCCL chose it."""

    def label(entry: Algorithm) -> str:
        return " ".join(filter(None, (entry.collective, entry.algorithm, entry.protocol)))

    spans = []
    for name, entries in itertools.groupby(algorithms, label):
        sizes = [entry.bytes for entry in entries]
        spans.append(f"{name}: {phrases.size_span(sizes[0], sizes[-1])}")
    return spans


def _breakable(name: str) -> Markup:
    return Markup(",<wbr>").join(re.split(",(?! )", name))


def _with_code(text: str) -> Markup:
    """The catalogue marks commands with backticks."""
    parts = re.split(r"`([^`]+)`", text)
    return Markup().join(Markup("<code>%s</code>") % part if n % 2 else part for n, part in enumerate(parts))


def _start_phases(summary: Summary, manifest: Manifest) -> dict[str, dict[Phase, float]]:
    """Return, by stack, the seconds in each phase of its plain start."""
    start = traits.plain_start(manifest)
    timed = {check.stack: check.phases_s for check in summary.checks if check.check == start}
    by_stack = {stack: {phase: phases.get(phase, 0) for phase in START_PHASES} for stack, phases in timed.items()}
    return {stack: phases for stack, phases in by_stack.items() if any(phases.values())}


def _by_stack_and_check(rows: Iterable[_Row]) -> dict[tuple[str, str], list[_Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.stack, row.check].append(row)
    return dict(grouped)


def _checks_by_stack(summary: Summary) -> dict[str, dict[str, Check]]:
    by_stack: dict[str, dict[str, Check]] = {stack.name: {} for stack in summary.stacks}
    for check in summary.checks:
        by_stack[check.stack][check.check] = check
    return by_stack


def _memory_rows(summary: Summary) -> dict[str, dict[str, Memory]]:
    """Return every footprint, and each leak that some stack has, by title and then by stack."""
    rows: dict[str, dict[str, Memory]] = {use.title: {} for use in summary.memory if use.notable}
    for use in summary.memory:
        if use.title in rows:
            rows[use.title][use.stack] = use
    return rows


def _kernel_rows(summary: Summary) -> dict[str, dict[str, dict[str, Kernel]]]:
    """Return the kernels by check, then by title, and then by stack."""
    rows: dict[str, dict[str, dict[str, Kernel]]] = {}
    for kernel in summary.kernels:
        rows.setdefault(kernel.check, {}).setdefault(kernel.title, {})[kernel.stack] = kernel
    return rows


@functools.cache
def environment() -> jinja2.Environment:
    """Return the templates, with the functions that they may call."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("stackproof.report.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        breakable=_breakable,
        bytes=units.show_bytes,
        seconds=units.show_seconds,
        sentence=phrases.sentence,
        spans=_algorithm_spans,
        with_code=_with_code,
    )
    templates.globals.update(
        colour=palette.colour,
        counted=phrases.counted,
        dashes=palette.dashes,
        doubts=findings.doubts,
        marker=palette.marker,
        one_size=SizeRange.ONE_SIZE,
        phase_colours=palette.PHASES,
        ranks=phrases.ranks,
        signs={tone: sign for tone, (sign, _) in grid.TONES.items()},
        tones=grid.TONES,
        verdict_tone=_verdict_tone,
    )
    return templates


def render(summary: Summary, run: Run, evidence: Sequence[Mapping[str, FailureEvidence]], csv: str) -> str:
    """Return the page, with `csv` inside it as a download. `run` gives only the host and what each stack is made of."""
    manifest = run.manifest
    # The summary may have shorter names than the run, but it has the stacks in the same order.
    names = [stack.name for stack in summary.stacks]
    places = {name: place for place, name in enumerate(names)}
    checks = _checks_by_stack(summary)
    check_names = list(dict.fromkeys(check.check for check in summary.checks))
    differing, alike = grid.rows(summary, manifest, checks, check_names)
    measurements = summary.measurements if len(summary.measurements) <= MOST_MEASUREMENTS else []
    template = environment().get_template("report.html")
    return template.render(
        summary=summary,
        stacks=summary.stacks,
        checks=checks,
        comparisons=_by_stack_and_check(summary.comparisons),
        measurements=_by_stack_and_check(measurements),
        manifest=manifest,
        source=traits.source(manifest),
        end=run.end,
        facts=dict(zip(names, run.facts.values(), strict=True)),
        evidence=dict(zip(names, evidence, strict=True)),
        places=places,
        many=len(names) > findings.FEW_STACKS,
        anchor=lambda check: f"check-{places[check.stack] + 1}-{check_names.index(check.check)}",
        unfolded_rows=findings.unfolded_rows(summary.stacks, summary.newest_safe),
        findings=findings.worst_first(summary.stacks, checks),
        differing=differing,
        alike=alike,
        version_grids=grid.version_grids(summary, manifest),
        csv=base64.b64encode(csv.encode(errors="replace")).decode(),
        curves=charts.curves(summary, manifest),
        start_phases=_start_phases(summary, manifest),
        scaling=charts.scaling(summary, manifest),
        kernel_rows=_kernel_rows(summary),
        memory_rows=_memory_rows(summary),
        loss_panels=_loss_panels(summary, places),
    )
