"""Plants secrets that are marked with Zq, and searches every byte that was written or printed."""

import base64
import re

import pytest

from support.harness import ROOT

VARIABLES = ["WANDB_KEY=Zqwandb", "NGC_CLI_KEY=Zqngckey", "DB_PASS=Zqdbpass", "DB_URL=postgres://me:Zqlogin@db.invalid"]
ORDINARY = ["MAX_TOKENS=131072", "TOKENIZERS_PARALLELISM=false"]
OPTIONS = ["--wandb-key", "Zqoption", "--aws-secret-key=Zqaws/Zqkey", "--password", "Zqtwo 'Zqwords\""]


def everything_in(folder):
    """Each file's name and bytes, and what a page holds in base64."""
    files = [bytes(path) + b"\n" + path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    embedded = [base64.b64decode(text) for data in files for text in re.findall(rb"base64,([\w+/=]+)", data)]
    return b"\n".join([*files, *embedded]).decode(errors="replace")


@pytest.fixture(scope="module")
def printed(module_cli, quickest):
    """By `watch` and by `publish`, with and without --redact."""
    (module_cli.folder / "tmp").mkdir()
    env = {"INHERITED_TOKEN": "Zqinherited", "TMPDIR": str(module_cli.folder / "tmp")}
    command = ["env", *VARIABLES, *ORDINARY, "python", ROOT / "tests/support/jobs/leaky.py", *OPTIONS]
    stack = f"{quickest},env.STACK_SECRET=Zqstack"
    results = [
        module_cli("watch", stack, "--verbose", "--device", "cpu", "--json", "--", *command, env=env),
        module_cli("publish", "site", "--verbose", "--with-output"),
        module_cli("publish", "redacted", "--redact", "--with-output"),
    ]
    assert [result.code for result in results] == [1, 0, 0], results[0].err
    return results


def test_no_secret_is_stored_printed_or_published(module_cli, printed):
    written = everything_in(module_cli.folder) + "".join(result.out + result.err for result in printed)
    assert [line[:300] for line in written.splitlines() if "Zq" in line] == []
    assert "logging in with *** *** ***" in everything_in(module_cli.folder / "results")
    assert "refused *** and" in everything_in(module_cli.folder / "site")


def test_ordinary_values_stay_in_the_log_and_in_the_command_that_reproduces_it(module_cli, printed):
    (log,) = module_cli.folder.glob("results/*/logs/*.job.log")
    assert set(ORDINARY) < set(log.read_text().splitlines())
    assert " ".join(ORDINARY) in printed[0].check("watch/command")["reproduce"]


def test_redact_leaves_no_host(module_cli, printed):
    assert all(f"xqhost{number}" in everything_in(module_cli.folder / "site") for number in (1, 2, 3))
    assert "xqhost" not in everything_in(module_cli.folder / "redacted")
