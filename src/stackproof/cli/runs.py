"""`stackproof runs`."""

import json
from collections import Counter
from typing import TYPE_CHECKING

from stackproof.cli.options import AsJson
from stackproof.options.commands import RunsOptions

if TYPE_CHECKING:
    from rich.text import Text

    from stackproof.app.runs import Listed

NAMED_STACKS = 4


def _verdicts(run: "Listed") -> "Text":
    from stackproof.report.render.terminal_table import verdict_style
    from stackproof.system.progress import plain

    if run.problem:
        return plain(run.problem)
    parts = [
        plain(f"{stack.name}: ") + plain(stack.label, verdict_style(stack.verdict, run.gpu_tested))
        for stack in run.stacks[:NAMED_STACKS]
    ]
    others = Counter(stack.label for stack in run.stacks[NAMED_STACKS:])
    parts += [plain(f"{count} more: {label}") for label, count in others.items()]
    return plain("; ").join(parts)


def runs(*, options: RunsOptions, as_json: AsJson = False) -> None:
    """List the stored runs with their stacks and verdicts, the latest last."""
    from rich.console import Console

    from stackproof.app import runs as app
    from stackproof.system.progress import plain

    listed, stored = app.latest(options)
    if as_json:
        print(json.dumps({"schema": 1, "runs": [run.model_dump(mode="json") for run in listed]}, indent=1))
        return
    console = Console(highlight=False, soft_wrap=True)
    if not listed:
        console.print(plain(f"There is no run in {options.results}. Make one with `matrix`."))
    if stored > len(listed):
        console.print(plain(f"The latest {len(listed)} of {stored} runs. --last {stored} lists all.", "dim"))
    width = max((len(run.run) for run in listed), default=0)
    for run in listed:
        console.print(plain(f"{run.run:{width}}  {run.kind or '-':7}  {run.state:7}  ") + _verdicts(run))
