"""Gets torch's flight recorder out of a rank: on request while it is stuck, or from the dump that it left."""

import contextlib
import glob
import os
import signal
import sys
import threading
from typing import Any, Dict, Iterator, List, Optional, Tuple

from stackproof_suites.evidence import recording
from stackproof_suites.evidence.recording import Recording
from stackproof_suites.protocol import GroupProgress, Json, from_json, to_json
from stackproof_suites.system import events

ANSWER = ".recorder"
BEGUN = ".begun"  # added to the name of an answer, while a rank works on it
DUMP_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
# torch's private functions, with their arguments. Each backend has its own recorder, under names that vary.
_READERS: List[Tuple[str, Json]] = [
    ("_dump_fr_trace", {}),
    ("_dump_nccl_trace", {}),
    ("_dump_fr_trace", {"backend": "nccl"}),
    ("_dump_fr_trace", {"backend": "nccl2"}),
]


def dump_variables(stem: str) -> Dict[str, str]:
    """Return the variables that tell torch's watchdog where to leave the recorder before it ends the rank."""
    return dict.fromkeys(DUMP_VARIABLES, stem + ".dump")


def _groups() -> Dict[str, Tuple[Any, List[int]]]:
    """Return the process groups of this rank by their names, with their members."""
    groups = {}
    with contextlib.suppress(Exception):
        world = sys.modules["torch.distributed.distributed_c10d"]._world
        for group, name in list(world.pg_names.items()):
            groups[name] = group, sorted(world.pg_group_ranks[group])
    return groups


def _counted() -> Recording:
    """Read each backend's own count of collectives, which needs no recorder and includes DDP's calls from C++."""
    groups = {}
    for name, (group, members) in _groups().items():
        with contextlib.suppress(Exception):
            count = group._get_sequence_number_for_group()
            backend = group._get_backend_name()
            progress = GroupProgress(members, entered=count, queued=count, done=count)
            groups[recording.group_title(backend, name)] = recording.with_kind(progress, backend, name)
    return Recording([], groups)


@contextlib.contextmanager
def _without_the_compiler() -> Iterator[None]:
    """Keep torch from importing its compiler to look for compiled code in the calls' stacks, which takes seconds."""
    names = vars(sys.modules["torch"])
    import_lazily = names.get("__getattr__")
    own_thread = threading.get_ident()

    def look_up(name: str) -> Any:
        if not import_lazily or (name == "_inductor" and threading.get_ident() == own_thread):
            raise AttributeError(name)
        return import_lazily(name)

    if import_lazily:
        names["__getattr__"] = look_up
    try:
        yield
    finally:
        if import_lazily:
            names["__getattr__"] = import_lazily


def _dump(reader: Any, options: Json, with_stacks: bool) -> Any:
    if not with_stacks:
        with contextlib.suppress(TypeError):  # the first releases with a recorder always give them
            return reader(includeStackTraces=False, **options)
    return reader(**options)


def _stay_on_own_gpu() -> None:
    """Move this thread to the rank's GPU. A dump queries CUDA events, which could make a context on GPU 0."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return
    in_use = [gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)]
    if in_use and torch.cuda.current_device() not in in_use:
        torch.cuda.set_device(in_use[0])


def _read(with_stacks: bool) -> Recording:
    with contextlib.suppress(Exception):
        _stay_on_own_gpu()
    c10d = getattr(sys.modules.get("torch._C"), "_distributed_c10d", None)
    dumps = []
    for name, options in _READERS:
        with contextlib.suppress(Exception), _without_the_compiler():
            dumps.append(recording.unpickle(_dump(getattr(c10d, name), options, with_stacks)))
    members = {name: ranks for name, (_, ranks) in _groups().items()}
    recorded = recording.of_dumps(dumps, members)
    counted = _counted()
    for title, group in counted.groups.items():
        # The rank has made no call since it started again, so the entries are of an earlier group of that name.
        if not group.entered and title in recorded.groups and not recorded.groups[title].unfinished:
            recorded.groups[title] = group
    return recorded if recorded.entries else counted


def publish(stem: str, with_stacks: bool = True) -> None:
    """Write what this process's recorder holds now. It must never harm the rank.

    Only a user's job needs the stack of each call, for its line.
    """
    with contextlib.suppress(Exception):
        open(stem + ANSWER + BEGUN, "w").close()
        events.publish(stem + ANSWER, to_json(_read(with_stacks)))
    with contextlib.suppress(OSError):
        os.unlink(stem + ANSWER + BEGUN)


def answer_on(number: int, stem: str) -> None:
    """In a check's rank, publish when the signal arrives, whichever thread receives it."""
    wake, ring = os.pipe()
    os.set_blocking(ring, False)
    signal.signal(number, lambda *_: None)
    signal.siginterrupt(number, False)
    # A Python handler would wait for the stuck main thread; the wake-up descriptor is written at once.
    signal.set_wakeup_fd(ring)

    def serve() -> None:
        while os.read(wake, 1)[0] != number:
            pass
        publish(stem, with_stacks=False)

    threading.Thread(target=serve, daemon=True).start()


def left_by(stem: str) -> Optional[Recording]:
    """Read the rank's own answer, or else its watchdog's dump, to whose name torch adds the rank."""
    answer = from_json(Recording, events.load(stem + ANSWER)) if os.path.exists(stem + ANSWER) else None
    if answer and answer.groups:
        return answer
    for path in glob.glob(glob.escape(stem) + ".dump*"):
        with contextlib.suppress(recording.NoDump, OSError), open(path, "rb") as stream:
            return recording.of_dumps([recording.unpickle(stream.read())])
    return answer
