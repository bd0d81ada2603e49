"""This process serves `symbolic`. It forks a worker for each connection that arrives on its standard input.

A worker reads a JSON request on each line and replies 1 or 0. When its time is up, the system ends it.
"""

import json
import logging
import os
import resource
import signal
import socket
import sys
import warnings

import sympy

from orarl.tasks.maths.expressions import are_equal, forbid_eval

_MEMORY_BYTES = 2 << 30  # for each worker


def serve() -> None:
    forbid_eval()
    logging.disable()
    warnings.simplefilter("ignore")
    # This also loads the grammar and most of SymPy, which should not count against an answer's time.
    if not are_equal(r"\frac{(x+1)^2}{\sqrt{4}}", r"0.5x^2+x+0.5", None):
        sys.exit(f"math-verify fails on a plain case, with SymPy {sympy.__version__}.")
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller decides what Ctrl-C ends.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # An ended worker leaves no zombie.
    control = socket.socket(fileno=sys.stdin.fileno())
    control.sendall(b".")
    while connections := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=connections[0]) as caller:
            if os.fork() == 0:
                try:
                    control.close()
                    _work(caller)
                finally:
                    os._exit(0)


def _work(caller: socket.socket) -> None:
    for line in caller.makefile("rb"):
        truth, answer, decimals, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = are_equal(truth, answer, decimals)
        signal.setitimer(signal.ITIMER_PROF, 0)
        caller.sendall(b"1" if verdict else b"0")


if __name__ == "__main__":
    serve()
