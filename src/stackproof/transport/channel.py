"""The input and the output of a program on one node, and the plainest way to get them: a command such as ssh."""

import os
import select
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Protocol

from stackproof.errors import BrokenStack
from stackproof.system import debug

AT_ONCE = 8  # channels that are being opened; a jump host drops some connections once there are ten


class Channel(Protocol):
    """The input and output of a program on a node.

    Closing the input tells the program to end. The output ends with the program, or when the node is lost.
    """

    stdin: IO[bytes]
    stdout: IO[bytes]

    def trouble(self) -> str | None:
        """Say why the output has ended, if that is not the stack's doing."""

    def wait(self, limit_s: float) -> None:
        """Give the program this long to end, and then let go of it."""


Opener = Callable[[IO[bytes]], Channel]  # the argument is a log, for what is printed beside the output


class Command:
    def __init__(
        self,
        command: Sequence[str],
        log: IO[bytes],
        env: Mapping[str, str] | None = None,
        first: bytes = b"",
        troubles: Mapping[int, str] | None = None,
    ) -> None:
        """Start the command, with `first` as the beginning of its input.

        `troubles` has the exit codes that are not the stack's doing, and what each means.
        """
        debug.command(command)
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                command, env=env, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True, bufsize=len(first) + 8192
            )
        except OSError as error:
            raise BrokenStack(f"{command[0]} cannot be run: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self.stdin = self._process.stdin
        self.stdout = self._process.stdout
        self.stdin.write(first)  # into the buffer, so this never waits
        self._troubles = troubles or {}

    def wait_for_output(self, limit_s: float) -> None:
        """Wait until the command prints something, and leave that unread."""
        poll = select.poll()
        poll.register(self.stdout, select.POLLIN)
        poll.poll(limit_s * 1000)

    def trouble(self) -> str | None:
        return self._troubles.get(self._process.poll() or 0)

    def wait(self, limit_s: float) -> None:
        try:
            self._process.wait(limit_s)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
