"""Pipes that close, streams that were never open, Ctrl-C at the end and a full disk, through the real command."""

import json
import os
import shlex
import signal
import subprocess

from support.harness import ROOT, Cli, unavailable
from support.logs import HEALTHY, SHM

LOG = ROOT / "tests/data/synthetic-2022.log"
WATCH = ("watch", "--device", "cpu", "--json", "--", "sh", "-c")
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def redirected(folder, redirection):
    return Cli(folder, ["sh", "-c", f'exec "$@" {redirection}', "sh"])


def summary_in(cli):
    (path,) = cli.folder.glob("reports/*/summary.json")
    return json.loads(path.read_text())


def exit_code_without_a_reader(cli, *arguments, **options):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as out:
        return cli.start(*arguments, out=out, **options).wait(120)


def test_a_pipe_without_a_reader_changes_no_exit_code(cli):
    (cli.folder / "healthy").write_text(HEALTHY)
    assert exit_code_without_a_reader(cli, "explain", "healthy") == 0


def test_a_watched_job_outlives_the_reader_of_its_output(cli):
    process = cli.start(*WATCH, "echo begun; until [ -e gate ]; do sleep 0.1; done; seq 20000; touch finished")
    assert "begun\n" in process.stderr
    process.stdout.close()
    process.stderr.close()
    (cli.folder / "gate").touch()
    assert (process.wait(120), (cli.folder / "finished").exists()) == (0, True)
    assert '"kind":"end"' in cli.recorded()
    assert summary_in(cli)["stacks"][0]["verdict"] == "pass"


def test_a_closed_input_is_an_empty_one(tmp_path):
    result = redirected(tmp_path, "<&-")("explain")
    assert (result.code, len(result.err.splitlines())) == (2, 1)


def test_results_that_cannot_be_printed_are_no_success(tmp_path):
    (tmp_path / "log").write_text(HEALTHY)
    result = redirected(tmp_path, ">/dev/full")("explain", "log", "--json")
    assert (result.code, "standard output" in result.err) == (3, True)


def test_import_bears_accents_in_an_ascii_locale_a_password_that_is_its_name_and_a_closed_pipe(cli):
    (cli.folder / "caf\u00e9.log").write_text(LOG.read_text().replace("Synthetic", "Synth\u00e9tique"))
    code = exit_code_without_a_reader(cli, "import", "caf\u00e9.log", env=ASCII | {"POSTGRES_PASSWORD": "import"})
    (stack,) = summary_in(cli)["stacks"]
    assert (code, stack["name"], stack["verdict"]) == (0, "caf\u00e9.log", "pass")


def test_ctrl_c_is_never_silent(cli):
    process = cli.start("explain", stdin=True)
    process.stdin.write(HEALTHY * 1000)  # more than a pipe holds, so it is reading once this returns
    process.send_signal(signal.SIGINT)
    result = cli.finish(process)
    assert (result.code, result.err.strip()) == (3, "Could not finish: it was interrupted.")


def test_a_watched_job_and_its_report_outlast_a_full_results_disk(cli):
    disk = cli.folder / "results"
    disk.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24k", "tmpfs", disk]).returncode:
        unavailable("root, to mount a small disk")
    try:
        result = cli(*WATCH, f"seq 20000; touch finished; echo {shlex.quote(SHM)}; exit 1")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert ((cli.folder / "finished").exists(), summary_in(cli)) == (True, result.json)
    assert result.check("watch/command")["cause"] == "shm-too-small"
    assert all(words in result.err for words in (str(disk), "No space left"))


def test_a_temporary_folder_with_no_room_is_named(cli):
    disk = cli.folder / "tmp"
    disk.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600k", "tmpfs", disk]).returncode:
        unavailable("root, to mount a small disk")
    try:
        result = cli(*WATCH, "true", env={"TMPDIR": str(disk)})
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert (result.code, f"The disk under {disk}" in result.err, "Errno" in result.err) == (3, True, False)
