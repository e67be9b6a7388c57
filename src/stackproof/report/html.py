"""One self-contained page, rendered from a judged run alone."""

import base64
import functools
import re
from collections import defaultdict
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from stackproof.diagnose import blame, stack_diff
from stackproof.judge import acceptance, checks, rates
from stackproof.judge.checks import CheckResult
from stackproof.judge.verdicts import Judgement, StackResult
from stackproof.report import charts, drawing, palette, timeline, words
from stackproof.store import Json
from stackproof.system import units

GROUP_TITLES = {
    "watch": "Your own job",
    "bench": "Benchmarks: must be ok, and as fast as the baseline",
    "conform": "Conformance: must give the right answers",
    "init": "Start-up and teardown: must be ok",
    "hazard": "Hazards: mistakes on purpose. A prompt error is good; only a change from the baseline counts",
}
FEW_STACKS = 5  # beyond these, cells hold a sign and no words, and known hazards come without their logs
FULL_PER_STACK = 3
MOST_FIGURES = 600  # rows of a chart's table; the CSV has them all
SIGNS = {
    "bad": "\u2715",
    "accepted": "\u2691",
    "doubt": "?",
    "known": "!",
    "good": "\u2713",
    "plain": "\u00b7",
    "skipped": "\u2013",
}


def _tone(result: CheckResult) -> str:
    if result.skipped and not result.lost:
        return "skipped"
    if result.acquitted or result.looks_worse:
        return "doubt"
    if result.change == "worse" or (result.failed and not result.hazard):
        return "accepted" if result.accepted else "bad"
    if result.hazardous:
        return "known"
    if any(each.open for each in result.comparisons):
        return "doubt"
    return "plain" if result.hazard else "good"


def _algorithm_spans(algorithms: list[Json]) -> list[str]:
    spans: list[tuple[str, list[int]]] = []
    for entry in algorithms:
        label = " ".join(filter(None, (entry["collective"], entry["algorithm"], entry["protocol"])))
        if not spans or spans[-1][0] != label:
            spans.append((label, []))
        spans[-1][1].append(entry["bytes"])
    return [f"{label}: {' to '.join(dict.fromkeys(map(units.show_bytes, (s[0], s[-1]))))}" for label, s in spans]


def _breakable(name: str) -> Markup:
    return Markup(",<wbr>").join(name.split(","))


def _with_code(text: str) -> Markup:
    """The catalogue marks commands with backticks."""
    parts = re.split(r"`([^`]+)`", text)
    return Markup().join(Markup("<code>%s</code>") % part if n % 2 else part for n, part in enumerate(parts))


def _by_number(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)]


def _version_grids(judgement: Judgement) -> list[Json]:
    """For each CUDA, its stacks by torch and NCCL, where more than one of either was crossed."""
    cells: dict[str, dict[tuple[str, str], list[StackResult]]] = defaultdict(lambda: defaultdict(list))
    for stack in (stack for stack in judgement.stacks if not stack.entry.control):
        # A broken stack has shown nothing, so it is placed by what was asked for.
        known = stack.entry.versions | {k: v for k, v in judgement.run.facts[stack.name].observed.items() if v}
        if all(known.get(key) for key in ("torch", "cuda", "nccl_loaded")):
            cells[known["cuda"]][known["torch"].partition("+")[0], known["nccl_loaded"]].append(stack)
    if all(len(own) < 2 for own in cells.values()):
        return []
    axes = {
        cuda: [sorted({key[side] for key in own}, key=_by_number) for side in (0, 1)] for cuda, own in cells.items()
    }
    ordered = sorted(cells, key=_by_number)
    return [{"cuda": c, "torch": axes[c][0], "nccl": axes[c][1], "cells": dict(cells[c])} for c in ordered]


def _in_full(stacks: Sequence[StackResult]) -> set[tuple[str, str]]:
    """The checks whose stacks and logs are on the page, which must stay small enough to mail."""
    chosen = []
    for place, stack in enumerate(stacks):
        kinds = {(check.worst, check.phase, check.blame.kind): check for check in reversed(stack.findings)}
        chosen += [check for check in stack.findings if check in kinds.values()][:FULL_PER_STACK]
        if len(stacks) <= FEW_STACKS or not place:
            chosen += stack.known_hazards
    return {(check.stack, check.check) for check in chosen}


@functools.cache
def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.PackageLoader("stackproof.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters.update(bytes=units.show_bytes, seconds=units.show_seconds, tally=rates.tally, tone=_tone)
    made.filters.update(ratio=checks.ratio, where=checks.where, ranks=blame.name, alike=blame.group_stacks)
    made.filters.update(
        spans=_algorithm_spans, accepted=acceptance.describe, breakable=_breakable, with_code=_with_code
    )
    made.globals.update(
        signs=SIGNS, phase_colours=palette.PHASES, timeline=timeline.rows, rate=rates.describe, colour=palette.colour
    )
    return made


def render(judgement: Judgement, summary: Json, csv: str) -> str:
    run, stacks = judgement.run, judgement.stacks
    places = {stack.name: place for place, stack in enumerate(stacks)}
    names = {name: n for n, name in enumerate(dict.fromkeys(check for stack in stacks for check in stack.checks))}
    figures: dict[tuple[str, str], list[Json]] = defaultdict(list)
    for row in summary["measurements"] if len(summary["measurements"]) <= MOST_FIGURES else ():
        figures[row["stack"], row["check"]].append(row)
    with drawing.styled():
        curves, startups = charts.curves(summary, run.manifest.threshold), charts.startups(summary)
        scaling = charts.scaling(summary)
    groups = {title: [name for name in names if name.startswith(group)] for group, title in GROUP_TITLES.items()}
    return (
        environment()
        .get_template("report.html")
        .render(
            run=run,
            manifest=run.manifest,
            stacks=stacks,
            places=places,
            many=len(stacks) > FEW_STACKS,
            summary=summary,
            gpu_tested=judgement.gpu_tested,
            label=lambda stack: words.verdict_label(summary, stack.verdict),
            anchor=lambda result: f"check-{places[result.stack] + 1}-{names[result.check]}",
            groups={title: found for title, found in groups.items() if found},
            version_grids=_version_grids(judgement),
            in_full=_in_full(stacks),
            changes={
                s.name: stack_diff.differences(run, run.baseline_of(s.name), s.name) for s in stacks if not s.baseline
            },
            figures=dict(figures),
            safe_title=words.newest_safe(summary),
            csv=base64.b64encode(csv.encode(errors="replace")).decode(),
            curves=curves,
            startups=startups,
            scaling=scaling,
        )
    )
