"""A way to the Docker engine that a test can cut, without touching the engine."""

import contextlib
import socket
import tempfile
import threading


class Relay:
    def __init__(self, target):
        self._target = target
        self._folder = tempfile.TemporaryDirectory()
        self.path = f"{self._folder.name}/socket"
        self._sockets = [socket.socket(socket.AF_UNIX)]

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                ends = (self._sockets[0].accept()[0], socket.socket(socket.AF_UNIX))
                ends[1].connect(self._target)
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def __enter__(self):
        self._sockets[0].bind(self.path)
        self._sockets[0].listen()
        threading.Thread(target=self._serve, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._folder.cleanup()
        for each in self._sockets:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)
