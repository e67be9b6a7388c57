"""The words for what an image does beside communicating: its kernels, and the programs that behave differently."""

from stackproof.judge.behaviour import Changed
from stackproof.judge.enums import Change
from stackproof.report.summary import Behaviour, Kernel, Tone
from stackproof.system import units
from stackproof_suites.protocol import ProgramResult

LEAST_SHOWN_PEAK = 1 << 20
_TONES: dict[Change, Tone] = {Change.WORSE: "bad", Change.BETTER: "good"}


def worded(kernel: Kernel) -> Kernel:
    parts = [units.show_seconds(kernel.time_us / 1e6)]
    if kernel.ratio is not None:
        parts.append(f"{kernel.ratio:.2f}x")
    if kernel.change in _TONES:
        parts.append(kernel.change)
    if kernel.peak_bytes and kernel.peak_bytes >= LEAST_SHOWN_PEAK:
        parts.append(units.show_bytes(kernel.peak_bytes))
    return kernel.model_copy(update={"text": ", ".join(parts), "tone": _TONES.get(kernel.change, "plain")})


def _result(result: ProgramResult, place: int | None) -> str:
    numbers = result.numbers[:3] if place is None else [result.numbers[place]]
    more = ", ..." if place is None and len(result.numbers) > len(numbers) else ""
    return result.text or ", ".join(f"{number:.6g}" for number in numbers) + more


def behaviour(changed: Changed) -> Behaviour:
    program = changed.after.program
    before, after = (_result(result, changed.place) for result in changed)
    return Behaviour(program=program, before=before, after=after, text=f"{program}: {before} \u2192 {after}")
