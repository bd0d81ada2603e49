"""Applies a change to a host's module once the host itself has imported it."""

from collections.abc import Callable, Mapping
from types import ModuleType

import wrapt

Patches = Mapping[str, Callable[[ModuleType], None]]  # by the name of the module that each changes


def apply_on_import(patches: Patches) -> None:
    """Importing the modules here would slow every process, and would fix verl's platform before it is chosen."""
    for module_name, patch in patches.items():
        wrapt.register_post_import_hook(patch, module_name)
