"""Runs the user's command, passes its output on, and decides when it has stalled."""

import contextlib
import os
import re
import select
import signal
import sys
import time
from typing import Dict, Optional

from stackproof_suites.api.registry import Json
from stackproof_suites.evidence import snapshot
from stackproof_suites.harness import events
from stackproof_suites.protocol import PHASES
from stackproof_suites.system import network, procs
from stackproof_suites.watch import ranks, tracker
from stackproof_suites.watch.output import Output

POLL_S = 0.1
BEAT_S = 10.0
TERM_LIMIT_S = 5.0
# Any Python may load this, version 2 included. It then steps aside for the stack's own sitecustomize.
SITECUSTOMIZE = """
import sys
sys.path[:] = [path for path in sys.path if path != {site!r}]
if sys.version_info >= (3, 6):
    sys.path.insert(0, {suites!r})
    try:
        __import__("stackproof_suites.watch.hooks", fromlist=["install"]).install()
    except Exception:
        pass
    sys.path.remove({suites!r})
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", ours)
"""


def _environment(job: Json, scratch: str, ras_port: int) -> Dict[str, str]:
    site = os.path.join(scratch, "site")
    os.mkdir(site)
    with open(os.path.join(site, "sitecustomize.py"), "w", encoding="utf-8") as stream:
        stream.write(SITECUSTOMIZE.format(site=site, suites=job["exchange"]))
    env = {name: value for name, value in dict(os.environ, **job["env"]).items() if value is not None}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (site, env.get("PYTHONPATH"))))
    env.update({tracker.FOLDER_VARIABLE: scratch, tracker.WATCHER_VARIABLE: str(os.getpid())})
    defaults = {
        "PYTHONUNBUFFERED": "1",  # or a healthy job's output would wait in a buffer
        "NCCL_RAS_ADDR": f"127.0.0.1:{ras_port}",
        "HOROVOD_STALL_CHECK_TIME_SECONDS": str(int(min(max(job["stall_s"] / 3, 1), 60))),
    }
    if "NCCL_DEBUG" not in env:
        defaults.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=os.path.join(scratch, "%p.nccl"))
    if not {"TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"} & set(env):
        defaults.update(TORCH_NCCL_TRACE_BUFFER_SIZE="200", TORCH_FR_BUFFER_SIZE="200")
    return dict(defaults, **env)


def _become(job: Json, env: Dict[str, str], output: int) -> int:
    os.dup2(output, 1)
    os.dup2(output, 2)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(job["cwd"])
        os.execvpe(job["command"][0], job["command"], env)
    except OSError as error:
        print(f"{job['command'][0]} cannot be run in {job['cwd']}: {error.strerror}", file=sys.stderr)
    return 127


class Watcher:
    def __init__(self, job: Json, scratch: str, ras_port: int) -> None:
        self._job = job
        self._ras_port = ras_port
        self._out = events.Writer(os.path.join(job["exchange"], "job-0.out"))
        self._relay = open(os.path.join(job["exchange"], "output"), "wb")  # noqa: SIM115
        self._ranks = ranks.Job(scratch)
        self._output = Output()
        self._tail = b""
        self._code: Optional[int] = None
        self._pipe, inlet = os.pipe()
        env = _environment(job, scratch, ras_port)
        self._pid = procs.fork(lambda: _become(job, env, inlet))
        os.close(inlet)
        self._open = True
        self._began = self._progress_t = time.monotonic()

    def _read(self, limit_s: float) -> None:
        until = time.monotonic() + limit_s
        while select.select([self._pipe] * self._open, [], [], max(until - time.monotonic(), 0))[0]:
            data = os.read(self._pipe, 1 << 16)
            self._open = bool(data)
            self._tail = (self._tail + data)[-snapshot.TAIL_CHARACTERS :]
            shows_progress = self._output.shows_progress(data, time.monotonic())
            self._relay.write(data)
            self._relay.flush()
            if shows_progress:
                self._progress_t = time.monotonic()
            if time.monotonic() > until:
                return

    def _beat(self) -> None:
        self._out.emit("beat")

    def _report(self, outcome: str, message: Optional[str], note: Optional[str] = None) -> None:
        found = self._ranks.evidence(outcome == "hang", os.path.join(self._job["exchange"], "py-spy"), self._beat)
        trial: Json = {
            "outcome": outcome,
            "ranks": len(found["ranks"]),
            "message": message,
            "notes": [note] * bool(note),
        }
        trial["evidence"] = {"used_nccl": found["used_nccl"]}
        if outcome != "ok":
            failed = [rank for rank in found["ranks"] if rank["outcome"] != "ok"]
            trial["phase"] = min((rank["phase"] for rank in failed), key=PHASES.index, default=None)
            trial["failed_after_s"] = round(
                time.monotonic() - (self._progress_t if outcome == "hang" else self._began), 3
            )
            trial["evidence"] = dict(found, launcher_log=self._tail.decode(errors="replace"))
            trial["evidence"]["ras"] = snapshot.ras_status(self._ras_port) if outcome == "hang" else None
        self._out.emit("launch", trial=trial, observed=self._ranks.observed())

    def _ended(self) -> None:
        code = self._code or 0
        errors = [process.history.error for process in self._ranks.ranks() if process.history.error]
        if code:
            how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
            lines = self._tail.decode(errors="replace").splitlines()
            last = [error["message"] for error in errors[:1]] or [line for line in lines if re.search(r"\w", line)][-1:]
            self._report("crash" if code < 0 else "error", ": ".join([f"the command {how}", *last])[:600])
        elif errors:
            self._report("error", "the command ended with status 0, but a rank failed: " + errors[0]["message"])
        else:
            self._report("ok", None)

    def _is_over(self) -> bool:
        self._code = procs.reap().get(self._pid, self._code)
        if self._code is None:
            return False
        # A launcher may return as soon as it has started its ranks.
        return bool(self._code) or not (self._open and self._ranks.any_alive())

    def run(self) -> None:
        job, stalled, counts, beat_t = self._job, False, self._ranks.update(), self._began
        while True:
            self._read(POLL_S)
            over = self._is_over()
            before, counts = counts, self._ranks.update()
            now = time.monotonic()
            if counts != before:
                self._progress_t = now
            if now - beat_t > BEAT_S:
                beat_t = now
                self._beat()
            quiet_s = now - self._progress_t
            if over:
                self._read(POLL_S)
                if stalled:
                    self._out.emit("launch", note=f"The stalled job went on, and ended with status {self._code}.")
                else:
                    self._ended()
                return
            if not stalled and quiet_s > job["stall_s"]:
                self._report("hang", f"no progress for {quiet_s:.0f} s")
                stalled = True
                if job["kill"]:
                    return
            # A job that is blocked when its time is up is not healthy yet: it must move again, or stall.
            if job["for_s"] and now - self._began > job["for_s"]:
                if stalled:
                    return
                if counts != before or not self._ranks.is_waiting():
                    silent = f", silent for the last {quiet_s:.0f} s" if quiet_s > job["for_s"] / 2 else ""
                    self._report("ok", None, f"ended by --for after {now - self._began:.0f} s{silent}")
                    return

    def end_the_job(self) -> None:
        """SIGTERM first, so that it may save its work. The warden kills what stays."""
        if self._code is None:
            self._relay.write(b"\nstackproof is ending the job.\n")
        for pid in procs.descendants(os.getpid()):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
        limit = time.monotonic() + TERM_LIMIT_S
        while procs.descendants(os.getpid()) and time.monotonic() < limit:
            self._read(POLL_S)
            procs.reap()
        self._relay.flush()
        self._out.emit("over", code=0)


def serve(exchange: str, scratch: str, settings: Json) -> int:
    procs.adopt_orphans()
    events.publish(os.path.join(exchange, "ready.json"), {})
    path = os.path.join(exchange, "job-0.json")
    while not os.path.exists(path):
        time.sleep(POLL_S)
    job = dict(events.load(path), exchange=exchange)
    job["cwd"] = job["cwd"] or settings["cwd"]
    with contextlib.ExitStack() as holder:
        watcher = Watcher(job, scratch, network.reserve(1, holder)[0])
        watcher.run()
        watcher.end_the_job()
    return 0
