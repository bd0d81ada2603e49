"""Loads users' tasks from outside this process: those of installed packages, and those that a launcher registered."""

import base64
import os
import pickle
import threading
from importlib.metadata import entry_points
from types import ModuleType

from orarl.tasks.task import Task

GROUP = "orarl.tasks"
VARIABLE = "ORARL_TASKS"  # The launcher passes its tasks, pickled, to its Ray workers in this environment variable.

_lock = threading.RLock()  # verl scores in many threads, and an entry point calls back into the registry.
_is_loading = False
_is_loaded = False
installed: dict[str, Task] = {}  # what `load` added


def load(tasks: dict[str, Task]) -> None:
    """Add the installed and the shipped tasks to `tasks`, once in each process."""
    global _is_loading, _is_loaded
    if _is_loaded:
        return
    with _lock:
        if _is_loading or _is_loaded:
            return
        _is_loading = True
        before = dict(tasks)
        try:
            _run_entry_points()
            if shipped := os.environ.get(VARIABLE):
                tasks.update(pickle.loads(base64.b64decode(shipped)))
            installed.update({name: task for name, task in tasks.items() if task is not before.get(name)})
            _is_loaded = True
        finally:
            _is_loading = False


def _run_entry_points() -> None:
    """Run each entry point, which is a module or a function that calls `register_task`."""
    for entry in entry_points(group=GROUP):
        try:
            target = entry.load()
            if not isinstance(target, ModuleType):
                target()
        except Exception as error:  # A ValueError must not escape, because it would pass for an unusable annotation.
            raise ImportError(f"The {GROUP} entry point `{entry.name} = {entry.value}` failed: {error!r}") from error
