"""Applies a function to a stream on several cores, in order and in bounded memory.

The pool is the standard library's. joblib does not serve, because its streaming pool starts new interpreters, which
lack the tasks that a user registered and take half as much memory again.
"""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from orarl.errors import OraRLError

MOST_PROCESSES = 4  # More would wait for the one process that reads and writes.

_function: Callable[[Any], Any]  # is set in each process of the pool


def map_in_order(function: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    """Yield the results. The processes are forked, which is safe only on Linux, so `function` is never pickled."""
    first = list(itertools.islice(items, 2))
    processes = min(len(os.sched_getaffinity(0)), MOST_PROCESSES) if sys.platform == "linux" else 1
    if len(first) < 2 or processes < 2:
        yield from map(function, itertools.chain(first, items))
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_process, (function,))
    try:
        waiting = deque(pool.submit(_call, item) for item in first)  # `pool.map` would read the whole stream at once.
        for item in items:
            waiting.append(pool.submit(_call, item))
            if len(waiting) > 2 * processes:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool:
        raise OraRLError("A worker process was killed, perhaps for lack of memory. No output was changed.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_process(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the run.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.freeze()  # A collection would copy the parent's pages.
    gc.set_threshold(100_000)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
