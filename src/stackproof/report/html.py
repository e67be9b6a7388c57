"""One self-contained page, rendered from a judged run alone."""

import jinja2

from stackproof import units
from stackproof.diagnose import blame
from stackproof.judge import checks, rates
from stackproof.judge.checks import CheckResult
from stackproof.judge.verdicts import Judgement, StackResult
from stackproof.report import charts
from stackproof.store import Json

GROUP_TITLES = {
    "bench": "Benchmarks: must be ok, and as fast as the baseline",
    "conform": "Conformance: must give the right answers",
    "init": "Start-up and teardown: must be ok",
    "hazard": "Hazards: mistakes on purpose. A prompt error is good; only a change from the baseline counts",
}


def verdict_label(judgement: Judgement, stack: StackResult) -> str:
    """A pass without GPUs must never read as a pass."""
    return "pass on CPU" if stack.verdict == "pass" and judgement.run.manifest.device == "cpu" else stack.verdict


def _tone(result: CheckResult) -> str:
    if result.skipped:
        return "skipped"
    if result.change == "worse" or (result.failed and not result.hazard):
        return "bad"
    if result.worst in ("hang", "wrong") or any(each.open for each in result.comparisons):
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


def render(judgement: Judgement, summary: Json) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stackproof.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=units.show_bytes, seconds=units.show_seconds, tally=rates.tally, tone=_tone)
    environment.filters.update(ratio=checks.ratio, where=checks.where, ranks=blame.name, alike=blame.group_stacks)
    environment.filters.update(spans=_algorithm_spans)
    names = [stack.name for stack in judgement.stacks]
    rows = list(dict.fromkeys(check for stack in judgement.stacks for check in stack.checks))
    failures = [check for stack in judgement.stacks for check in stack.checks.values() if check.example]
    return environment.get_template("report.html").render(
        run=judgement.run,
        manifest=judgement.run.manifest,
        stacks=judgement.stacks,
        summary=summary,
        label=lambda stack: verdict_label(judgement, stack),
        colour=lambda name: charts.colour(names.index(name)),
        anchor=lambda result: f"failure-{names.index(result.stack)}-{rows.index(result.check)}",
        groups={
            title: found for group, title in GROUP_TITLES.items() if (found := [r for r in rows if r.startswith(group)])
        },
        failures=sorted(failures, key=lambda check: (_tone(check) != "bad", _tone(check) != "doubt")),
        gated=[each for each in judgement.comparisons if each.primary or each.suspect],
        others=[
            each for each in judgement.comparisons if not (each.primary or each.suspect or each.range == "one size")
        ],
        charts=charts.charts(summary["measurements"], names),
    )
