"""The record of a patch, through which every change to a host's objects is made.

Each package that changes a host declares its patches in its `patches.py`. Together these files are the index.
Adding to a registry through the host's own public function is not a patch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import wrapt


@dataclass(frozen=True, kw_only=True)
class Patch:
    """A change to some members of a host's module or class, or of one instance of that class.

    The methods take members as keywords, and refuse any that the patch does not list. For example, after
    `PATCH.wrap(engine, forward_step=timed)`, a call of `engine.forward_step(batch)` runs `timed(stock, batch)`,
    where `stock` is the method that the engine had before.
    """

    target: str  # "package.module" or "package.module:Class"
    members: tuple[str, ...]
    reason: str
    remove_when: str

    def set(self, owner: Any, /, **values: Any) -> None:
        """Replace members of `owner` for good."""
        self._require_listed(*values)
        for name, value in values.items():
            setattr(owner, name, value)

    def wrap(self, owner: Any, /, **wrappers: Callable[..., Any]) -> None:
        """Wrap functions of `owner` for good. A wrapper gets the function that it replaces, and then the arguments."""
        self.set(owner, **{name: _around(getattr(owner, name), wrapper) for name, wrapper in wrappers.items()})

    @contextlib.contextmanager
    def during(self, owner: Any, /, **values: Any) -> Iterator[None]:
        """Replace members of `owner` for the length of a `with` block."""
        before = {name: getattr(owner, name) for name in values if hasattr(owner, name)}
        self.set(owner, **values)
        try:
            yield
        finally:
            self.set(owner, **before)
            for name in values.keys() - before.keys():
                delattr(owner, name)

    def before_forward(self, module: Any, hook: Callable[..., Any]) -> Any:
        """Give a torch module a forward pre-hook, and return the handle that removes it."""
        self._require_listed("forward")
        return module.register_forward_pre_hook(hook)

    def after_forward(self, module: Any, hook: Callable[..., Any]) -> Any:
        """Give a torch module a forward hook, and return the handle that removes it."""
        self._require_listed("forward")
        return module.register_forward_hook(hook)

    def on_import(self, change: Callable[[Any], object]) -> None:
        when_imported(self.target, change)

    def set_on_import(self, **values: Any) -> None:
        self.on_import(functools.partial(self.set, **values))

    def wrap_on_import(self, **wrappers: Callable[..., Any]) -> None:
        self.on_import(functools.partial(self.wrap, **wrappers))

    def _require_listed(self, *names: str) -> None:
        if unlisted := [name for name in names if name not in self.members]:
            raise ValueError(f"The patch of {self.target} lists {self.members}, so it may not change {unlisted}.")


def when_imported(target: str, act: Callable[[Any], object]) -> None:
    """Call `act` with a module or a class, named as a patch's target is, once the host has imported the module.

    Importing the module here would slow every process, and would fix verl's platform before it is chosen.
    """
    module_name, _, class_name = target.partition(":")
    wrapt.register_post_import_hook(lambda module: act(vars(module)[class_name] if class_name else module), module_name)


def _around(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return wrapped
