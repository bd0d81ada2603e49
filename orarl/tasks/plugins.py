"""Users' tasks from outside this process: those of installed packages, and those that a launcher registered."""

import base64
import os
import pickle
import threading
from importlib.metadata import entry_points
from types import ModuleType

from orarl.tasks.task import Task

GROUP = "orarl.tasks"
VARIABLE = "ORARL_TASKS"  # the launcher's tasks, pickled, in the environment that it gives its own Ray workers

_lock = threading.RLock()  # verl scores in many threads, and an entry point calls back into the registry
_is_loading = False
_is_loaded = False
installed: dict[str, Task] = {}  # what `load` added


def load(tasks: dict[str, Task]) -> None:
    """Add them to `tasks`, once in a process."""
    global _is_loading, _is_loaded
    if _is_loaded:
        return
    with _lock:
        if _is_loading or _is_loaded:
            return
        _is_loading, before = True, dict(tasks)
        try:
            _run_entry_points()
            if shipped := os.environ.get(VARIABLE):
                tasks.update(pickle.loads(base64.b64decode(shipped)))
            installed.update({name: task for name, task in tasks.items() if task is not before.get(name)})
            _is_loaded = True
        finally:
            _is_loading = False


def _run_entry_points() -> None:
    """Each is a module that calls `register_task`, or a function that does."""
    for entry in entry_points(group=GROUP):
        try:
            if not isinstance(target := entry.load(), ModuleType):
                target()
        except Exception as error:  # not a ValueError, which would pass for an unusable annotation
            raise ImportError(f"The {GROUP} entry point `{entry.name} = {entry.value}` failed: {error!r}") from error
