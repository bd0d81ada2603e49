"""Changes to a host's objects: once the host itself has imported their module, or for a while."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import wrapt

Patches = Mapping[str, Callable[[ModuleType], None]]  # by the name of the module that each changes


def apply_on_import(patches: Patches) -> None:
    """Importing the modules here would slow every process, and would fix verl's platform before it is chosen."""
    for module_name, patch in patches.items():
        wrapt.register_post_import_hook(patch, module_name)


@contextlib.contextmanager
def replaced(target: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes if hasattr(target, name)}
    try:
        for name, value in attributes.items():
            setattr(target, name, value)
        yield
    finally:
        for name in attributes:
            setattr(target, name, before[name]) if name in before else delattr(target, name)
