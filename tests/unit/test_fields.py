"""Every text of a stored model declares what it holds, and every declared option survives a whole run's life."""

import json
import shlex
import typing
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import BaseModel
from typer.testing import CliRunner

from stackproof import cli, store
from stackproof.app.bisect import BisectResult
from stackproof.judge import commands
from stackproof.options.commands import STORED
from stackproof.options.declare import declared
from stackproof.run.build import BuiltStack
from stackproof.store import End, Manifest, Record, StackEntry, Traits, Trial, fields
from stackproof.store.writer import RunWriter
from stackproof.system.redact import Redactor
from stackproof_suites.holds import Name

SOURCES = ["matrix", "watch", "attach"]
SECRET = "planted-secret-value"


def undeclared(shape, path):
    match shape:
        case fields.Text(holds=None):
            yield path
        case fields.Items():
            yield from undeclared(shape.item, path)
        case fields.Keyed():
            yield from undeclared(shape.key, f"the keys of {path}")
            yield from undeclared(shape.value, path)
        case fields.Fields():
            for name, inner in shape.by_name.items():
                yield from undeclared(inner, f"{path}.{name}")


@pytest.mark.parametrize("model", [Manifest, *typing.get_args(Record), *STORED.values(), BisectResult, BuiltStack])
def test_every_text_field_declares_what_it_holds(model):
    assert list(undeclared(fields.shape_of(model), model.__name__)) == []


def test_a_field_that_declares_nothing_is_found():
    class Inner(typing.NamedTuple):
        said: Name
        unsaid: list[str] | None

    class Outer(BaseModel):
        by_name: dict[str, Inner]

    assert list(undeclared(fields.shape_of(Outer), "Outer")) == ["the keys of Outer.by_name", "Outer.by_name.unsaid"]


def test_options_of_one_name_hold_the_same_in_every_command():
    together = fields.shape_of(Manifest).by_name["options"].by_name
    for source in SOURCES:
        assert fields.shape_of(STORED[source]).by_name.items() <= together.items()


def every_option(source):
    """Gives each stored option a value of its type. Those that name machines get names that must not be published."""
    values = {}
    types = typing.get_type_hints(STORED[source])
    for name, declaration in declared(STORED[source]).items():
        kind = next(iter(typing.get_args(types[name])), types[name])
        by_type = {
            bool: True,
            int: 3,
            str: f"{name}-value",
            Path: f"/srv/zq/{name}",
            list[str]: [f"{name}-a", f"{name}-b"],
        }
        if declaration.stored:
            values[name] = list(declaration.choices)[-1] if declaration.choices else by_type[kind]
    machines = {name: f"zq-{name}" for name in ("hosts", "context", "namespace", "registry", "pods") if name in values}
    job = {"workload": [f"python train.py --api-key {SECRET}"]} if "workload" in values else {}
    return STORED[source].from_values(values | machines | job)


def stored_run(results, source, options):
    manifest = Manifest(
        source=source,
        device="cpu",
        ranks=2,
        stacks=[StackEntry(name="a", spec="image:a")],
        checks={"c/c": "a check"},
        traits={"c/c": Traits(own_job=source != "matrix")},
        options=options.stored(),
    )
    writer = RunWriter.new(results, manifest, Redactor())
    writer.add(Trial(stack="a", check="c/c", outcome="hang", ranks=2))
    writer.add(End(seconds=1))
    writer.close()
    return writer.run.folder


def run_command(*words):
    result = CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, result.stdout


@pytest.mark.parametrize("source", SOURCES)
def test_a_run_with_every_option_set_is_stored_compared_and_published(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    options = every_option(source)
    first = stored_run(Path("results"), source, options)
    second = stored_run(Path("results"), source, replace(options, namespace="zq-other"))

    stored = store.load(first).manifest.options
    assert SECRET not in str(stored)
    assert {**stored, "workload": None} == {**options.stored(), "workload": None}

    code, out = run_command("compare", first, second, "--json")
    assert code == 1
    assert "Settings differ in run 2: --namespace: zq-namespace \u2192 zq-other." in json.loads(out)["caveats"]

    assert run_command("publish", tmp_path / "site", first, second, "--redact")[0] == 0
    published = "".join(path.read_text() for path in (tmp_path / "site").rglob("*.*"))
    assert "--namespace" in published and "zq" not in published and SECRET not in published


@pytest.mark.parametrize("source", SOURCES)
def test_the_command_that_shows_a_finding_again_parses_to_the_same_options(tmp_path, monkeypatch, source):
    options = every_option(source)
    run = store.load(stored_run(tmp_path, source, options))
    run.manifest.command = ["7"] if source != "matrix" else []
    words = shlex.split(commands.rerun(run, ["a"], ["c/c"]))
    seen = []
    monkeypatch.setattr(f"stackproof.app.{source}.run", lambda *arguments: seen.append(arguments[-1]))
    monkeypatch.setattr("sys.argv", words)
    CliRunner().invoke(cli.app, words[1:])
    for name, declaration in declared(options).items():
        if declaration.reproduces:
            assert seen[0].stored()[name] == run.manifest.options[name], name


def test_a_change_in_any_value_of_a_repeated_option_is_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = every_option("watch")
    runs = [stored_run(Path("results"), "watch", replace(options, mount=[path, "/b"])) for path in ("/old", "/new")]
    caveats = json.loads(run_command("compare", *runs, "--json")[1])["caveats"]
    assert "Settings differ in run 2: --mount: /old /b \u2192 /new /b." in caveats
