"""One self-contained page, rendered from a judged run alone."""

import base64
import functools
import itertools
import re
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from stackproof.diagnose import stack_diff, stacks, suspects
from stackproof.judge import measures, traits
from stackproof.judge.checks import CheckResult
from stackproof.judge.compare import Comparison
from stackproof.judge.enums import FINDINGS, Change, SizeRange, Verdict
from stackproof.judge.verdicts import Judgement
from stackproof.report import (
    charts,
    findings,
    grid,
    loss_chart,
    memory,
    palette,
    stack_views,
    table,
    tallies,
    timeline,
    wording,
    workloads,
)
from stackproof.report.drawing import Panel
from stackproof.report.summary import Loss, Measurement, Summary
from stackproof.store import Algorithm, Manifest
from stackproof.system import units
from stackproof_suites.protocol import Phase, RankSnapshot

MOST_FIGURES = 600  # rows of a chart's table; the CSV has them all
START_PHASES = (Phase.RENDEZVOUS, Phase.FIRST_COLLECTIVE, Phase.TEARDOWN)


def _verdict_tone(verdict: Verdict, gpu_tested: bool, accepted: bool) -> str:
    if accepted:
        return "accepted"
    if verdict in FINDINGS:
        return "bad"
    if verdict is not Verdict.PASS:
        return "doubt"
    return "good" if gpu_tested else "plain"


def _comparison_tone(comparison: Comparison) -> str:
    if comparison.change is Change.WORSE:
        return "bad"
    return "doubt" if comparison.open else ""


def _finding_title(result: CheckResult) -> str:
    return tallies.tally(result.trials) if result.failed else grid.text(result)


def _shown_comparisons(result: CheckResult) -> list[Comparison]:
    """Its ranges, and then those single sizes that looked worse."""
    ranges = [each for each in result.comparisons if each.range is not SizeRange.ONE_SIZE]
    return ranges + [each for each in result.comparisons if each.range is SizeRange.ONE_SIZE and each.suspect]


def _by_measure(result: CheckResult) -> dict[str, Comparison]:
    """A workload's comparisons, by the column that shows each."""
    speed = measures.speed_among(each.series.measure for each in result.comparisons)
    found = {}
    for each in result.comparisons:
        if measure := each.series.measure:
            found["speed" if measure is speed else measure.name.lower()] = each
    return found


def _loss_panels(summary: Summary, places: dict[str, int]) -> dict[str, list[Panel]]:
    by_check: dict[str, dict[int, Loss]] = {row.check: {} for row in summary.workloads}
    for row in summary.workloads:
        if row.loss:
            by_check[row.check][places[row.stack]] = row.loss
    return {check: loss_chart.panels(by_place) for check, by_place in by_check.items()}


def _ranks_title(alike: Sequence[RankSnapshot]) -> str:
    """Names ranks that are in the same place."""
    first = alike[0]
    title = suspects.name(rank.rank for rank in alike).capitalize()
    if first.job:
        title += " of the second job"
    if len(alike) == 1 and first.node:
        title += f" on {first.node}"
    return title if first.phase is Phase.WORK else f"{title}, in {first.phase}"


def _algorithm_spans(algorithms: list[Algorithm]) -> list[str]:
    """Each algorithm with the neighbouring sizes at which NCCL chose it."""

    def label(entry: Algorithm) -> str:
        return " ".join(filter(None, (entry.collective, entry.algorithm, entry.protocol)))

    spans = []
    for name, entries in itertools.groupby(algorithms, label):
        sizes = [entry.bytes for entry in entries]
        spans.append(f"{name}: {wording.size_span(sizes[0], sizes[-1])}")
    return spans


def _breakable(name: str) -> Markup:
    return Markup(",<wbr>").join(re.split(",(?! )", name))


def _with_code(text: str) -> Markup:
    """The catalogue marks commands with backticks."""
    parts = re.split(r"`([^`]+)`", text)
    return Markup().join(Markup("<code>%s</code>") % part if n % 2 else part for n, part in enumerate(parts))


def _start_phases(summary: Summary, manifest: Manifest) -> dict[str, dict[Phase, float]]:
    """By stack, the seconds in each phase of its plain start."""
    start = traits.plain_start(manifest)
    timed = {check.stack: check.phases_s for check in summary.checks if check.check == start}
    by_stack = {stack: {phase: phases.get(phase, 0) for phase in START_PHASES} for stack, phases in timed.items()}
    return {stack: phases for stack, phases in by_stack.items() if any(phases.values())}


def _figures(summary: Summary) -> dict[tuple[str, str], list[Measurement]]:
    """The measurements by stack and check, unless there are too many to show."""
    figures: dict[tuple[str, str], list[Measurement]] = {}
    if len(summary.measurements) <= MOST_FIGURES:
        for row in summary.measurements:
            figures.setdefault((row.stack, row.check), []).append(row)
    return figures


@functools.cache
def environment() -> jinja2.Environment:
    """The templates, with the functions that they may call."""
    made = jinja2.Environment(
        loader=jinja2.PackageLoader("stackproof.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters.update(
        alike=stacks.group_stacks,
        breakable=_breakable,
        by_measure=_by_measure,
        bytes=units.show_bytes,
        cell_text=grid.text,
        comparison_tone=_comparison_tone,
        finding_title=_finding_title,
        ranks_title=_ranks_title,
        seconds=units.show_seconds,
        shown_comparisons=_shown_comparisons,
        spans=_algorithm_spans,
        tally=tallies.tally,
        tone=grid.tone,
        with_code=_with_code,
    )
    made.globals.update(
        colour=palette.colour,
        dashes=palette.dashes,
        doubts=findings.doubts,
        grid=grid,
        marker=palette.marker,
        memory=memory,
        phase_colours=palette.PHASES,
        rate=tallies.describe,
        signs={tone: sign for tone, (sign, _) in grid.TONES.items()},
        stack_views=stack_views,
        table=table,
        timeline=timeline.rows,
        verdict_tone=_verdict_tone,
        wording=wording,
        workloads=workloads,
    )
    return made


def render(judgement: Judgement, summary: Summary, csv: str) -> str:
    """The report's page, with `csv` inside it as a download."""
    run = judgement.run
    stacks = judgement.stacks
    places = {stack.name: place for place, stack in enumerate(stacks)}
    checks = list(dict.fromkeys(check for stack in stacks for check in stack.checks))
    candidates = [stack.name for stack in stacks if not stack.baseline]
    differing, alike = grid.rows(judgement, checks)
    template = environment().get_template("report.html")
    return template.render(
        run=run,
        manifest=run.manifest,
        source=traits.source(run.manifest),
        stacks=stacks,
        places=places,
        many=len(stacks) > findings.FEW_STACKS,
        summary=summary,
        gpu_tested=summary.gpu_tested,
        label=lambda stack: summary.verdict_word(summary.stacks[places[stack.name]]),
        anchor=lambda result: f"check-{places[result.stack] + 1}-{checks.index(result.check)}",
        columns=table.columns(summary),
        leading=findings.leading(stacks, summary.newest_safe),
        findings=findings.worst_first(stacks),
        in_full=findings.in_full(stacks),
        differing=differing,
        alike=alike,
        version_grids=grid.version_grids(judgement),
        changes={name: stack_diff.differences(run, run.baseline_of(name), name) for name in candidates},
        figures=_figures(summary),
        csv=base64.b64encode(csv.encode(errors="replace")).decode(),
        curves=charts.curves(summary, run.manifest),
        start_phases=_start_phases(summary, run.manifest),
        scaling=charts.scaling(summary, run.manifest),
        memory_rows=memory.table(stacks),
        loss_panels=_loss_panels(summary, places),
    )
