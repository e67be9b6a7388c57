"""What a check is given: its place in the job, and calls that leave evidence before they block."""

import collections
import contextlib
import datetime
import functools
import os
import re
import time
from typing import Callable, Deque, Iterator, List, Optional, Sequence, Set

from stackproof_suites.api import device, patterns
from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.protocol import (
    FailedPart,
    Json,
    KernelTime,
    Phase,
    ProgramResult,
    RankPlan,
    Readings,
    Sample,
    SkipCause,
    Written,
    WrongValue,
    to_json,
)
from stackproof_suites.system import events, network

REPORTED_ERRORS = 5
LISTED_MEMBERS = 16  # a larger group of everyone is recorded as None
MOST_SHOWN = 200  # by one check
_NUMBER = re.compile(r"(?<!\w)\d[\w.+-]*")  # such as a count or a version, which may differ between stacks
MASTER_WAIT_S = 2.0  # for the store to open, once every rank has its device


def signal_path(folder: str, name: str) -> str:
    """Return the file of a signal. Signals order a trial's ranks; the harness gives `failed` and `ended-<slot>`."""
    return os.path.join(folder, "signal-" + name)


class Unsupported(Exception):
    """The stack lacks what this check needs. Every rank must raise it alike."""

    cause = SkipCause.UNSUPPORTED


class Missing(Unsupported):
    """The stack has no form of a collective or a feature at all. That is a finding if the baseline has it."""

    cause = SkipCause.MISSING


class Abandoned(Exception):
    """The rank that this one was waiting for has failed."""


class Group:
    def __init__(self, name: str, members: List[int], options: Json) -> None:
        self.name = name
        self.members = members
        self.options = options  # what a torch.distributed call needs to address this group
        self.count = 0


class Rank:
    def __init__(self, plan: RankPlan, index: int, writer: events.Writer) -> None:
        slot = plan.slots[index]
        self.plan = plan
        self.slot = slot
        self.index = index
        self.rank = slot.rank
        self.size = slot.world
        self.job = slot.job
        self.params = plan.params
        self.ports = plan.ports
        self.timeout = datetime.timedelta(seconds=plan.timeout_s)
        self.events = writer
        self.check = ""  # the name of the check that is running
        self.world = Group("world", [], {})
        self._device: Optional[device.Device] = None
        self._phase = Phase.IMPORT
        # If a thread of Gloo's frees a tensor while its group is destroyed, older torch deadlocks on the GIL.
        self._kept: Deque[object] = collections.deque(maxlen=8)
        self._began = time.monotonic()
        self._joins = self._groups = self._errors = 0
        self._shown: Optional[Set[str]] = None  # by the body of the present check

    @property
    def device(self) -> device.Device:
        """The rank's device. It is bound on first use, so that a check may change what is visible before that."""
        if self._device is None:
            self._device = device.bind(self.slot.device, self.slot.gpu)
        return self._device

    @property
    def calls_are_slow(self) -> bool:
        """Tell whether even a small collective takes milliseconds, as where ranks take turns on one GPU."""
        return self.device.is_small or len({(slot.node, slot.gpu) for slot in self.plan.slots}) < len(self.plan.slots)

    def phase(self, name: Phase) -> None:
        self._phase = name
        self.events.emit("phase", name=name)

    def note(self, text: str) -> None:
        self.events.emit("note", text=text)

    def shows(self, part: str) -> None:
        """Record that a type, a form or a feature was really tried. A candidate must show what its baseline does."""
        if self._shown is not None and part not in self._shown and len(self._shown) < MOST_SHOWN:
            self._shown.add(part)
            self.events.emit("shown", part=part)

    @property
    def has_shown_anything(self) -> bool:
        return bool(self._shown)

    @contextlib.contextmanager
    def in_body(self) -> Iterator[None]:
        """Mark the check's own code, since what the harness does around it does not count as shown."""
        self._shown = set()
        try:
            yield
        finally:
            self._shown = None

    def progress(self) -> None:
        """Show that the rank is not stuck, within a step that makes no collective."""
        self.events.emit("progress")

    def expect_to_take(self, seconds: float) -> None:
        """Say how long the next step should take, where it makes no collective. Its deadline grows by that."""
        self.events.emit("expect", seconds=seconds)

    def caveat(self, text: str) -> None:
        """Tell the team something that it must know before it moves to this stack. That decides no verdict."""
        self.events.emit("caveat", text=text)

    def tcp(self, port: int = 0) -> str:
        address = self.plan.team.address
        return "tcp://{}:{}".format(f"[{address}]" if ":" in address else address, self.ports[port])

    def _store_is_up(self, port: int) -> bool:
        return self.signalled("store") if self.slot.node else not network.is_free(port)

    def _line_up(self, method: str) -> None:
        """Wait for all ranks and the store. A rank that comes early backs off at random, which swamps the timing."""
        # Ranks get their CUDA contexts, or finish their imports, seconds apart.
        self.signal(f"bound-{self.index}")
        for index in range(len(self.plan.slots)):
            self.wait_for(f"bound-{index}")
        if self.rank:
            port = self.ports[0] if method == "env://" else int(method.rpartition(":")[2])
            limit = time.monotonic() + MASTER_WAIT_S
            self.wait_until(lambda: self._store_is_up(port) or time.monotonic() > limit)

    def file(self) -> str:
        return "file://" + os.path.join(self.plan.folder, "store")

    def join(self, method: Optional[str] = None, eager: bool = True, master_first: bool = False) -> None:
        method = method or self.tcp()
        options = self.device.init_options()
        if not eager:
            options = {}
        if method != "env://":
            options.update(rank=self.rank, world_size=self.size)
        self.phase(Phase.RENDEZVOUS)
        # Within the phase, so that a rank that never gets its device shows as behind. The clock runs from the last.
        if master_first:
            self._line_up(method)
        dist.init_process_group(self.device.backend, init_method=method, timeout=self.timeout, **options)
        self.joined()

    def joined(self) -> None:
        """Record that the rank has a new default group."""
        self._joins += 1
        title = "world" if self._joins == 1 else f"world {self._joins}"
        self.world = self._announce(title, range(self.size), {})
        self.events.emit("joined", group=title)

    def start(self, method: Optional[str] = None, eager: bool = True, master_first: bool = False) -> None:
        """Join, and prove the connection with one verified all-reduce."""
        self.join(method, eager, master_first)
        self.phase(Phase.FIRST_COLLECTIVE)
        self.all_reduce()
        self.phase(Phase.WORK)

    def leave(self) -> None:
        self.phase(Phase.TEARDOWN)
        dist.destroy_process_group()

    def _announce(self, name: str, members: Sequence[int], options: Json) -> Group:
        if self.rank in members:
            everyone = len(members) == self.size > LISTED_MEMBERS
            self.events.emit("group", group=name, members=None if everyone else list(members))
        return Group(name, list(members), options)

    def new_group(self, members: Sequence[int]) -> Group:
        """Make a group. Every rank of the world must call this, members or not."""
        with self.collective("new_group"):
            handle = dist.new_group(list(members), timeout=self.timeout)
        return self.adopt_group(handle, members)

    def adopt_group(self, handle: object, members: Sequence[int]) -> Group:
        """Take on a group that torch has made. Every rank of the world must call this, so that all name it alike."""
        self._groups += 1
        return self._announce(f"group {self._groups}", members, {"group": handle})

    def drop_group(self, group: Group) -> None:
        if self.rank in group.members:
            dist.destroy_process_group(group.options["group"])
            self.progress()

    @contextlib.contextmanager
    def collective(
        self, op: str, group: Optional[Group] = None, calls: int = 1, expect_s: float = 0.0
    ) -> Iterator[Callable[[], object]]:
        """Record the calls made inside as entered, then queued, then done.

        A timed loop that synchronises by itself calls the yielded function first, which is cheap.
        """
        self.shows(op)
        group = group or self.world
        group.count += calls
        line = events.encode("queued", group=group.name, count=group.count)
        queued = functools.partial(os.write, self.events.fd, line)
        self.events.emit("entered", group=group.name, count=group.count, op=op, expect_s=expect_s)
        yield queued
        queued()
        self.device.synchronize()
        self.events.emit("done", group=group.name, count=group.count)

    def empty(self, count: int, dtype: str = "float32") -> "torch.Tensor":
        return torch.empty(count, dtype=getattr(torch, dtype), device=self.device.target)

    def data(self, group: Optional[Group] = None, dtype: str = "float32", op: str = "SUM") -> patterns.Data:
        """Return data that belongs only to this job, this trial and this point in the group's sequence."""
        group = group or self.world
        return patterns.Data(f"{self.plan.seed}/{self.job}/{group.name}/{group.count}", dtype, len(group.members), op)

    def all_reduce(self, group: Optional[Group] = None, count: int = 256, dtype: str = "float32") -> None:
        """Make one all-reduce, and verify it."""
        self.all_reduce_unverified(group, count, dtype)()

    def all_reduce_unverified(
        self, group: Optional[Group] = None, count: int = 256, dtype: str = "float32"
    ) -> Callable[[], None]:
        """Make one all-reduce, and return the function that verifies it."""
        group = group or self.world
        data = self.data(group, dtype)
        tensor = patterns.fill(self.empty(count, dtype), data.row(self.rank))
        self._kept.append(tensor)
        with self.collective("all_reduce", group):
            dist.all_reduce(tensor, **group.options)
        sources = [(member, 0) for member in group.members]
        what = f"all_reduce #{group.count}"
        return lambda: self.expect_pattern(tensor, data.combined(sources), what)

    def largest(self, value: float) -> float:
        """Return the largest of the ranks' values, so that all act on the same figure."""
        tensor = torch.tensor([value], dtype=torch.float64).to(self.device.target)
        with self.collective("all_gather"):
            values = [torch.empty_like(tensor) for _ in range(self.size)]
            dist.all_gather(values, tensor)
        return max(float(gathered.item()) for gathered in values)

    def smallest(self, value: float) -> float:
        return -self.largest(-value)

    def wrong(self, what: str, mismatch: Optional[patterns.Mismatch] = None) -> None:
        """Record wrong data and go on, so that the other ranks are not left waiting."""
        self._errors += 1
        if self._errors <= REPORTED_ERRORS:
            after_s = round(time.monotonic() - self._began, 3)
            value = WrongValue(what, self.rank, self._phase, after_s)
            if mismatch:
                value = value._replace(index=mismatch.place, expected=mismatch.expected, actual=mismatch.actual)
            self.events.emit("wrong", value=to_json(value))

    def fails(self, part: FailedPart) -> None:
        """Record that one part of the check failed, and go on. The trial then ends in an error."""
        self.events.emit("failed part", value=to_json(part))

    def kernel_time(self, kernel: KernelTime) -> None:
        """Record the times of one case, for a check that runs `alone`."""
        self.events.emit("kernel", value=to_json(kernel))

    def result(self, result: ProgramResult) -> None:
        """Record what a seeded program gave, to be listed if the baseline's differs."""
        self.events.emit("result", value=to_json(result))

    def sample(self, sample: Sample) -> None:
        """Record this rank's times, for a check whose `timing` is by size or whole."""
        self.events.emit("sample", value=to_json(sample._replace(rank=self.rank)))

    def readings(self, readings: Readings) -> None:
        """Record what this rank held, for a check that `takes_readings`."""
        self.events.emit("readings", value=to_json(readings._replace(rank=self.rank)))

    def hand_over(self, written: Sequence[Written]) -> None:
        """Send files to the host, for a check that `hands_over`. Another stack finds them in `params.handed`."""
        for files in written:
            self.events.emit("written", value=to_json(files))

    def begin(self, check: str) -> None:
        self.check = check
        self._errors = 0
        self.events.emit("begin", check=check)

    def expect_pattern(self, tensor: "torch.Tensor", row: Sequence[float], what: str, offset: int = 0) -> None:
        """Report wrong data unless a flat tensor, of any length, repeats `row`. `offset` is added to the index."""
        mismatch = patterns.mismatch(tensor, row)
        if mismatch:
            self.wrong(what, mismatch._replace(place=mismatch.place + offset))

    def expect(self, tensor: "torch.Tensor", row: Sequence[float], what: str) -> None:
        """Report wrong data unless the tensor holds all of `row`, as its type rounds it, and then repeats it."""
        if not len(row):
            raise ValueError(f"rank.expect has no values to compare {what} with")
        self.shows(_NUMBER.sub("N", what))
        if tensor.numel() < len(row):
            self.wrong(what, patterns.Mismatch(tensor.numel(), f"{len(row)} elements or more", str(tensor.numel())))
            return
        if tensor.is_floating_point():
            row = torch.tensor(row, dtype=torch.float64).to(tensor.dtype).double().tolist()
        self.expect_pattern(tensor.reshape(-1), row, what)

    def expect_same(self, tensor: "torch.Tensor", what: str) -> None:
        """Report this rank unless most ranks hold exactly its values. A NaN is the same as a NaN."""
        self.shows(_NUMBER.sub("N", what))
        flat = tensor.reshape(-1).contiguous()
        copies = [torch.empty_like(flat) for _ in range(self.size)]
        with self.collective("all_gather"):
            dist.all_gather(copies, flat)
        compared = [patterns.difference(flat, copy) for copy in copies]
        differences = [difference for difference in compared if difference]
        if 2 * len(differences) >= self.size:
            self.wrong(what, differences[0])

    def expect_same_numbers(self, tensor: "torch.Tensor", what: str) -> None:
        """Report this rank unless most ranks hold exactly its values, and none of them is NaN."""
        self.expect_same(tensor, what)
        if torch.isnan(tensor.double()).any():
            self.wrong(f"{what}: some are NaN")

    def signal(self, name: str) -> None:
        open(signal_path(self.plan.folder, name), "a").close()

    def signalled(self, name: str) -> bool:
        return os.path.exists(signal_path(self.plan.folder, name))

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.signalled("failed"):
                raise Abandoned
            time.sleep(0.0005)

    def wait_for(self, *names: str) -> None:
        self.wait_until(lambda: all(map(self.signalled, names)))

    def excuse(self) -> None:
        """Leave this rank out of the outcome: what happens to it from here on is the check's own doing."""
        self.events.emit("excused")

    def park(self) -> None:
        """Stay alive and connected, but take no further part."""
        self.excuse()
        while True:
            time.sleep(60)
