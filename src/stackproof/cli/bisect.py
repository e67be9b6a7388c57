"""`stackproof bisect`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from stackproof.cli import options


def bisect(
    good: Annotated[str, typer.Argument(metavar="GOOD", help="A stack on which the check is fine.")],
    bad: Annotated[str, typer.Argument(metavar="BAD", help="One on which it is not. It may be the older.")],
    only: Annotated[list[str] | None, typer.Option(metavar="CHECK", help="Needed unless BAD is broken.")] = None,
    config_file: options.ConfigFile = None,
    runtime: options.Runtime = options.RuntimeName.auto,
    device: options.Device = options.DeviceName.auto,
    ranks: options.Ranks = None,
    gpus: options.Gpus = None,
    allow_busy: options.AllowBusy = False,
    profile: options.Profile = None,
    trials: options.Trials = None,
    timeout: options.Timeout = None,
    sizes: options.Sizes = None,
    threshold: options.Threshold = None,
    base_image: options.BaseImage = None,
    results: options.Results = Path("results"),
    reports: options.Reports = Path("reports"),
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
) -> None:
    """Find the component, and then the release, that changed a check. Exits 1 when BAD is bad."""
    from rich.console import Console

    from stackproof.accelerators import nvidia
    from stackproof.bisection import lines
    from stackproof.bisection.probe import Prober
    from stackproof.bisection.search import Found, conclusion, search
    from stackproof.cli import dry_run as preview
    from stackproof.cli import output, parse
    from stackproof.cli.order import Order
    from stackproof.judge.verdicts import Judgement, judge
    from stackproof.planning.settings import Settings
    from stackproof.report import summary
    from stackproof.run import manifest as manifests
    from stackproof.run import matrix as run_matrix
    from stackproof.runtimes import choose
    from stackproof.stacks.select import Selection, select
    from stackproof.stacks.spec import Stack, with_unique_names
    from stackproof.store.writer import RunWriter, new_id
    from stackproof.system import interrupts, locks
    from stackproof.system.progress import Progress, plain
    from stackproof.system.redact import Redactor

    config = parse.load_config(config_file, base_image)
    typed = {"device": device, "ranks": ranks, "profile": profile, "timeout": timeout, "sizes": sizes}
    order = Order(
        only=only or ["init/startup"], trials=trials if only else 1, threshold=threshold, experiment_budget="0"
    )
    settings = replace(order.model_copy(update=typed).settings(nvidia.choose(device, gpus)), rehearsal=False)
    ends = select([good, bad], config, settings.gpus).stacks
    components = lines.differing(*ends)
    parse.check_writable(results, "--results")
    parse.check_writable(reports, "--reports")
    redactor = Redactor([{"index": config.torch_index or ""}, *(stack.env for stack in ends)])
    progress, folder = Progress(redactor), results / f"bisect-{new_id()}"

    def run(stacks: list[Stack], wanted: Settings, throwaway: bool) -> Judgement:
        selection = Selection(with_unique_names(stacks))
        choice = choose.choose(selection.stacks, runtime, config, throwaway=throwaway)
        choose.check_disk(choice.needs)
        if wanted.gpus and not allow_busy:
            nvidia.refuse_busy(wanted.gpus)
        writer = RunWriter.new(folder, manifests.for_matrix(selection, wanted, False), redactor)
        try:
            with progress.live():
                run_matrix.Matrix(selection, choice, wanted, writer, progress).run(allow_busy)
        finally:
            with interrupts.deferred():
                for each in set(choice.runtimes.values()):
                    each.discard()
        if not throwaway:
            progress.say(f"The report on these two: {output.write(judge(writer.run), reports)['report']}")
        return judge(writer.run)

    warning = summary.warning(manifests.for_matrix(Selection(ends), settings, False))
    if dry_run:
        releases = {each: [stop.release for stop in lines.line(ends[0], ends[1], each)] for each in components}
        choice = choose.choose(ends, runtime, config)
        preview.show(Selection(ends), choice, settings, warning, redactor, as_json, releases)
        choose.check_disk(choice.needs)
        return
    if warning:
        progress.say(warning, "bold yellow")
    prober = Prober(ends[0], settings, run, progress)
    with locks.on_gpus(settings.gpus, progress):
        prober.compare_the_ends(ends[1], bool(only))
        found = search(ends[0], ends[1], prober) if prober.symptom else Found()
    said = conclusion(found) if prober.symptom else [f"{ends[1].name} is no worse than {ends[0].name} here."]
    stops = {"last_good": found.last_good, "first_bad": found.first_bad}
    document = redactor.data(
        {
            "schema": 1,
            "path": str(folder.absolute()),
            "warning": warning,
            "symptom": prober.symptom and prober.symptom.kind,
            "component": found.component,
            **{key: stop and stop.release for key, stop in stops.items()},
            **{f"{key}_stack": stop and stop.stack.spec for key, stop in stops.items()},
            **{key: getattr(found, key) for key in ("skipped", "cleared", "untested", "contradictions")},
            "monotonic": not found.contradictions,
            "conclusion": " ".join(said),
            "diagnosis": prober.why,
            "steps": prober.steps,
        }
    )
    text = json.dumps(document, indent=1) + "\n"
    (folder / "bisect.json").write_text(text, encoding="utf-8")
    steps = [f"  {step['result']:<8}{step['stack']}" for step in document["steps"]]
    cause = output.cause_lines(document["diagnosis"]) if prober.why and prober.why["confidence"] else []
    closing = "\n".join(["", *steps, "", document["conclusion"], *cause, f"The steps are in {folder}."])
    Console(stderr=as_json, highlight=False).print(plain(closing), soft_wrap=True)
    if as_json:
        print(text, end="")
    raise typer.Exit(int(bool(prober.symptom)))
