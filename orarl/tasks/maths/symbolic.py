"""Compares symbolic answers with math-verify, in a process of its own.

SymPy can work for ever on a short answer, and math-verify's own time limits fail in threads, where verl runs rewards.
No process pool serves: pebble's and loky's build on `multiprocessing`, which refuses to start a child from a daemonic
process such as a worker of a DataLoader or of a `multiprocessing.Pool`.
"""

import atexit
import functools
import importlib.util
import json
import os
import select
import subprocess
import sys
import threading
import warnings
from typing import Any

from orarl.errors import MissingExtra, excerpt

SECONDS = 5.0  # for one comparison
_START_SECONDS = 300.0


@functools.cache
def is_available() -> bool:
    return importlib.util.find_spec("math_verify") is not None


def require() -> None:
    if not is_available():
        raise MissingExtra("math", "Scoring a symbolic annotation")


def are_equal(truth: str, answer: str) -> bool:
    if not is_available():  # The truth is a number, or else `require` would have raised.
        warnings.warn(
            f"An answer that is not a plain number scores 0. {MissingExtra('math', 'Reading one')}", stacklevel=1
        )
        return False
    verdict = _CHECKER.ask(truth, answer)
    if verdict is None:
        warnings.warn(f"The answer {excerpt(answer)} scores 0: it was not read within {SECONDS:g} s.", stacklevel=1)
    return bool(verdict)


class _Checker:
    """Sends one comparison at a time to the `symbolic_server` process, which it starts when it needs one."""

    _process: Any

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._forget)

    def ask(self, truth: str, answer: str) -> bool | None:
        """Return whether the two are equal, or None if the process ran out of time or died."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            self._process.stdin.write(json.dumps([truth, answer]).encode() + b"\n")
            self._process.stdin.flush()
            if reply := self._read(SECONDS):
                return reply == b"1"
            self._stop()
            return None

    def _start(self) -> None:
        self._stop()
        command = [sys.executable, "-m", f"{__name__}_server"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        if not self._read(_START_SECONDS):
            self._stop()
            raise RuntimeError(f"math-verify did not start. To see why, run: {' '.join(command)}")

    def _read(self, seconds: float) -> bytes:
        poll = select.poll()  # select() fails in a process with over 1,024 open files
        poll.register(self._process.stdout, select.POLLIN)
        return self._process.stdout.readline().strip() if poll.poll(1000 * seconds) else b""

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _forget(self) -> None:
        """Start afresh, so that a forked child uses neither its parent's process nor its lock."""
        self._lock = threading.Lock()
        self._process = None


_CHECKER = _Checker()
