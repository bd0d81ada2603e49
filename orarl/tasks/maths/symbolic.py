"""Compares two expressions with math-verify, in other processes.

SymPy can work for ever on a short answer, and math-verify's own time limits fail in threads, where verl runs rewards.
No process pool serves: pebble's and loky's build on `multiprocessing`, which refuses to start a child from a daemonic
process such as a worker of a DataLoader or of a `multiprocessing.Pool`. So one server loads SymPy, and forks a worker
whenever a thread finds none idle. A slow answer then holds up only its own thread.
"""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading

SECONDS = 5.0  # of processor time for one comparison, so that a busy machine gives the same verdicts


class TooSlow(Exception):
    """The comparison ran out of time or memory."""


def are_equal(truth: str, answer: str, decimals: int | None = None) -> bool:
    """Return whether the two are equal or, given `decimals`, whether they agree to so many places."""
    return _WORKERS.ask(json.dumps([truth, answer, decimals, SECONDS]).encode() + b"\n")


class _Workers:
    """The connections to the workers of `symbolic_server`, which starts when it is first needed."""

    _server: subprocess.Popen[bytes] | None

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._forget)

    def ask(self, request: bytes) -> bool:
        with self._lock:
            worker = self._idle.pop() if self._idle else self._connect()
        with contextlib.suppress(ConnectionError):
            worker.sendall(request)
            if reply := worker.recv(1):
                self._idle.append(worker)
                return reply == b"1"
        worker.close()
        raise TooSlow

    def _connect(self) -> socket.socket:
        if self._server is None or self._server.poll() is not None:
            self._start()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return ours

    def _start(self) -> None:
        self._stop()
        command = [sys.executable, "-m", f"{__name__}_server"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        self._control, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment)
        if not self._control.recv(1):
            self._stop()
            raise RuntimeError("math-verify did not start. Its error is printed above.")

    def _stop(self) -> None:
        """End the server. Each worker ends when its connection closes."""
        while self._idle:
            self._idle.pop().close()
        if self._server is not None:
            self._control.close()
            self._server.kill()
            self._server.wait()
            self._server = None

    def _forget(self) -> None:
        """Start afresh, so that a forked child uses neither its parent's workers nor its lock."""
        self._lock = threading.Lock()
        self._idle: list[socket.socket] = []
        self._server = None


_WORKERS = _Workers()
