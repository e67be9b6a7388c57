"""The recipes of docs/architecture.md, followed in a copy of the source."""

import re
import shutil

from support.harness import ROOT, python_path


def example(section, language):
    text = (ROOT / "docs/architecture.md").read_text().partition(f"## {section}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def test_a_new_check_is_one_file_even_in_a_new_group(cli, quickest):
    suites = shutil.copytree(ROOT / "suites", cli.folder / "suites")
    code = example("Adding a check", "python")
    (suites / "stackproof_suites/checks/init/twice.py").write_text(code)
    (suites / "stackproof_suites/checks/mine.py").write_text(code.replace("init/twice", "mine/twice"))
    env = {"PYTHONPATH": python_path(ROOT / "src", suites)}
    result = cli.matrix(quickest, "--trials", 2, only=["init/twice", "mine/twice"], env=env)
    assert result.code == 0, result.err
    for name in ("init/twice", "mine/twice"):
        assert result.check(name)["outcomes"]["ok"] == 2
        assert name in result.page


def test_a_new_cause_is_one_table(cli):
    source = shutil.copytree(ROOT / "src", cli.folder / "src")
    with open(source / "stackproof/diagnose/causes.toml", "a") as causes:
        causes.write("\n" + example("Adding a cause", "toml"))
    (cli.folder / "job.log").write_text("step 7: cannot write shard 3: scratch is full\n")
    cli.coverage_file = None  # the copy is not to be measured
    result = cli("explain", "job.log", "--json", env={"PYTHONPATH": python_path(source, ROOT / "suites")})
    assert [cause["id"] for cause in result.json["causes"]] == ["scratch-full"]
