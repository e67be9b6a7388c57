"""What a stack must show before its checks begin: that it imports, is what was asked for, and starts."""

from collections import Counter

from packaging.version import Version

from stackproof.diagnose import nccl_log
from stackproof.diagnose.logs import causes_in
from stackproof.errors import BrokenStack, Halted
from stackproof.plan import Pace
from stackproof.recorder import Recorder
from stackproof.run import deadlines
from stackproof.run.driver import SURVEY_ENV, Driver, request_for
from stackproof.settings import Settings
from stackproof.stacks import catalog
from stackproof.stacks.spec import Stack
from stackproof.store import Json, Note, StackFacts
from stackproof_suites.registry import why_not

ATTEMPTS = 3


def check_swap(stack: Stack, observed: Json) -> None:
    swap = catalog.resolve(stack).swap if stack.kind == "built" else None
    if swap and observed["nccl_linkage"] != "dynamic":
        raise BrokenStack(f"NCCL is linked statically into this torch, so {swap} cannot be swapped in")
    if swap and observed["nccl_loaded"] != Version(swap).base_version:
        raise BrokenStack(f"NCCL {swap} was installed, but {observed['nccl_loaded']} is loaded. Check LD_PRELOAD.")


def _of_node(facts: Json) -> Json:
    observed = facts["observed"]
    gpus = ", ".join(f"{count} x {name}" for name, count in Counter(observed.get("gpu_names", [])).items())
    return {key: observed[key] for key in ("driver", "nccl_loaded")} | {
        "plugin": observed["fabric"]["plugin"],
        "gpus": gpus,
    }


def admit(driver: Driver, stack: Stack, settings: Settings, recorder: Recorder) -> None:
    """Wait for the supervisor's probe, and skip the checks that the stack cannot run."""
    facts = driver.session.wait_until_ready()
    recorder.add(
        StackFacts(
            stack=driver.name,
            observed=facts["observed"],
            nodes={n: _of_node(each) for n, each in facts["nodes"].items()},
        )
    )
    check_swap(stack, facts["observed"])
    driver.features = facts["features"]
    driver.pace = Pace(0, facts["import_s"], facts["can_fork"])
    if short := [name for name, each in facts["nodes"].items() if each["features"]["gpus"] < len(settings.gpus)]:
        raise Halted(f"Node {', '.join(short)} has fewer GPUs than the {len(settings.gpus)} of the first node")
    if driver.features["gpus"] != len(settings.gpus):
        raise BrokenStack(
            f"it sees {driver.features['gpus']} GPUs and was given {len(settings.gpus)}. "
            "Choose GPUs with --gpus, not with CUDA_VISIBLE_DEVICES in the stack."
        )
    if not facts["can_fork"]:
        text = f"Importing {driver.name} starts CUDA, so its trials, and all timed start-ups, use fresh interpreters."
        recorder.add(Note(text=text))
    for check in settings.checks:
        if reason := why_not(check, driver.features, settings.on_one_node if check.one_node else settings.per_node):
            driver.skip(check.name, reason)
    if settings.shared_gpu and not driver.features["can_share_gpu"]:
        driver.retired = "needs a GPU per rank, as NCCL before 2.5.6 cannot share one"


def calibrate(driver: Driver, settings: Settings, recorder: Recorder) -> None:
    """One start that is not timed against anything, and from which the deadlines derive."""
    failures = 0
    while True:
        result = driver.plain_start()
        trial = result["trials"][0]
        if trial["outcome"] != "ok":
            # A failure counts even here: it may be the one start in ten that goes wrong.
            driver.record(trial | {"round": -1, "notes": [*trial["notes"], "this was the stack's first start"]})
            failures += 1
            driver.after_kill(driver, "the first start")
        if trial["outcome"] not in ("error", "crash"):
            break
        if failures == ATTEMPTS:
            logs = [rank["log"] + rank["nccl_log"] for rank in trial["evidence"]["ranks"]]
            recorder.log(driver.name, "first-start", "\n".join(logs))
            raise BrokenStack(f"a plain start fails in {trial['phase']}: {trial['message']}")
    driver.healthy = trial["outcome"] == "ok"
    driver.grace = not result["hung"]
    phases_s = {} if result["hung"] else trial["phases_s"]
    driver.deadlines_s = deadlines.derive(settings.device, phases_s, driver.pace.import_s)
    start_s = sum(seconds for phase, seconds in phases_s.items() if driver.pace.can_fork or phase != "import")
    driver.pace = Pace(start_s, driver.pace.import_s, driver.pace.can_fork)
    recorder.add(StackFacts(stack=driver.name, deadlines_s=driver.deadlines_s))


def survey(driver: Driver, settings: Settings, recorder: Recorder) -> None:
    """One call per size with NCCL's logging on, which would spoil a timed launch."""
    params = settings.params()
    checks = [check for check in settings.checks if check.name in params["sweeps"] and driver.can_run(check)]
    if not checks:
        return
    params["sweeps"] = {name: [sweeps[0] | {"modes": []}] for name, sweeps in params["sweeps"].items()}
    result = driver.unjudged(request_for(checks, settings, {}), params=params, env=SURVEY_ENV, keep_nccl_log=True)
    recorder.log(driver.name, "nccl", result["nccl_log"])
    causes = {"causes": [cause.as_json() for cause in causes_in([result["nccl_log"]])]}
    recorder.add(StackFacts(stack=driver.name, nccl_choices=nccl_log.choices(result["nccl_log"]) | causes))
    for trial in result["trials"]:
        if trial["outcome"] not in ("ok", "skipped"):
            driver.record(trial | {"round": -1})
            driver.after_kill(driver, trial["check"])
