"""What a command prints: the doctor's lines, a cause, and the verdicts at the end of a run."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console

from stackproof.judge import traits
from stackproof.judge.enums import FINDINGS, ExitCode, Verdict
from stackproof.judge.explanation import Explanation
from stackproof.judge.verdicts import Judgement, StackResult
from stackproof.report import published, tallies, wording, workloads
from stackproof.report.summary import Cause, DoctorLine, Finding, Stack, Summary
from stackproof.report.terminal_table import print_table
from stackproof.runtimes.choose import RuntimeSelection
from stackproof.stacks.select import Selection
from stackproof.store import DoctorResult, Run
from stackproof.system.progress import Progress, plain

REASONS_SHOWN = 4
DIFFERENCES_SHOWN = 6
_STATUS_STYLES = {"failure": "red", "warning": "yellow", "ok": "green", "could not check": "dim"}
_STATUS_WIDTH = 17


def say_selection(selection: Selection, choice: RuntimeSelection, progress: Progress) -> None:
    """Say which runtime was chosen, and which stacks were left out."""
    progress.say(choice.why)
    for name, reason in selection.left_out.items():
        progress.say(f"Left out: {name}. {reason}")
    for note in selection.notes:
        progress.say(note)


def _doctor_text(line: DoctorLine | DoctorResult) -> str:
    about = f"{line.check} ({line.stack})" if line.stack else line.check
    text = f"{about}: {line.text}"
    if not line.fix:
        return text
    if line.status == "could not check":
        return f"{text} {line.fix}"
    return f"{text}\n{'':{_STATUS_WIDTH}}Fix: {line.fix}"


def print_doctor(console: Console, lines: Iterable[DoctorLine | DoctorResult]) -> None:
    for line in lines:
        status = plain(line.status.ljust(_STATUS_WIDTH), _STATUS_STYLES[line.status])
        console.print(status + plain(_doctor_text(line)), soft_wrap=True)


def cause_lines(cause: Cause) -> list[str]:
    """A cause with its evidence and its remedy."""
    if not cause.confidence:
        return [f"Cause: unknown. {cause.explanation}"]
    lines = [f"Cause: {cause.id} ({cause.confidence}). {cause.explanation}"]
    lines += [f"  > {line}" for line in cause.evidence]
    lines.append(f"Remedy: {cause.remedy}")
    if cause.confidence == "likely":
        lines.append(f"To confirm it: {cause.experiment}")
    return lines


def _explanation_lines(explanation: Explanation, stack: Stack, own_job: bool) -> Iterator[str]:
    if stack.diagnosis:
        unsaid = [line for line in stack.diagnosis.evidence if line not in stack.decision]
        yield from cause_lines(stack.diagnosis.model_copy(update={"evidence": unsaid}))
        if stack.diagnosis.points_at:
            yield stack.diagnosis.points_at.text
    if pairs := wording.pairs(explanation):
        yield pairs
    if stack.remedy:
        status = "Verified" if stack.remedy.verified else "Not proven"
        yield f"{status}: with {stack.remedy.setting}, {stack.remedy.text}."
    elif explanation.experiments:
        yield f"Tried without success: {', '.join(each.change.label for each in explanation.experiments)}."
    if explanation.differences:
        yield f"Differs from the baseline in {'; '.join(map(str, explanation.differences[:DIFFERENCES_SHOWN]))}."
    if stack.reproduce and not own_job:  # whose command the user has just typed
        yield f"Reproduce: {stack.reproduce}"


def _reason_lines(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings[:REASONS_SHOWN]:
        yield f"{finding.text} {finding.accepted}" if finding.accepted else finding.text
        if finding.settle:
            yield f"To settle it: {finding.settle}"
    if len(findings) > REASONS_SHOWN:
        yield f"And {len(findings) - REASONS_SHOWN} more in the report."


def _detail_lines(result: StackResult, stack: Stack, own_job: bool) -> list[str]:
    """Its findings, then why the worst came about, and only then what is merely in doubt."""
    found = [each for each in stack.findings if each.verdict in FINDINGS]
    lines = list(_reason_lines(found))
    if own_job and result.failing_checks and not stack.accepted:
        lines = lines[1:]  # the decision has said it
    if result.failing_checks and len(found) > 1 and stack.verdict is not Verdict.BROKEN:
        lines.append(f"More on {result.failing_checks[0].check}:")
    explanation = list(_explanation_lines(result.explanation, stack, own_job)) if result.explanation else []
    doubts = list(_reason_lines([each for each in stack.findings if each.verdict not in FINDINGS]))
    lines += [*explanation, *doubts] if found else [*doubts, *explanation]
    lines += stack.caveats
    if result.known_hazards:
        known = [f"{traits.short_name(each.check)} ({tallies.tally(each.trials)})" for each in result.known_hazards]
        lines.append(f"Known hazards: {', '.join(known)}.")
    return lines + [each.text for each in stack.rollbacks]


def print_verdicts(console: Console, judgement: Judgement, summary: Summary) -> None:
    """Print each stack's reasons and then, where the eye lands, the warnings, the answer and the table."""

    def paragraph(lines: Iterable[str | None], style: str = "") -> None:
        if text := "\n".join(filter(None, lines)):
            console.print(plain("\n" + text, style), soft_wrap=True)

    for result, stack in zip(judgement.stacks, summary.stacks, strict=True):
        paragraph([stack.decision, *(f"  {line}" for line in _detail_lines(result, stack, summary.own_job))])
    paragraph([*map(workloads.in_words, summary.workloads), *map(published.in_words, summary.published)])
    paragraph([summary.warning, *summary.caveats, *map(wording.expiry, judgement.expired_acceptances)], "yellow")
    if len(summary.stacks) > 1 or not summary.own_job:  # one job's decision is all of its answer
        paragraph([f"{summary.answer}."], "bold")
        console.print()
        print_table(console, summary)
    paragraph([f"Report: {summary.report}"])


def resume_advice(run: Run, summary: Summary) -> str | None:
    """The command that would finish the run, if resuming it can change its exit code."""
    resumable = run.manifest.order and not run.manifest.compared
    if not resumable or not run.unfinished or summary.exit_code is ExitCode.OK:
        return None
    advice = f"To finish it: stackproof matrix --resume {shlex.quote(str(run.folder))}"
    if summary.enough_budget_s:
        advice += f" --budget {summary.enough_budget_s / 60:.0f}m"
    return advice


def print_ending(judgement: Judgement, summary: Summary, as_json: bool, last_words: str = "") -> None:
    """Print all that a command ends with. With `as_json`, stdout has the summary and nothing else."""
    console = Console(stderr=as_json, highlight=False)
    print_verdicts(console, judgement, summary)
    closing = resume_advice(judgement.run, summary) or last_words
    if closing:
        console.print(plain(f"\n{closing}"), soft_wrap=True)
    if as_json:
        print(summary.to_json(), end="")
