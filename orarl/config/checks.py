"""Checks of single settings. Each message starts with the setting's name."""

import math
from numbers import Integral, Real
from typing import Any

from orarl.errors import OraRLError, suggest

PREFIX = "algorithm.orarl"


def is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_number(name: str, value: Any, *, at_most: float = math.inf, positive: bool = False) -> None:
    """Refuse anything but a finite number in [0, at_most]; `positive` refuses 0 too."""
    if not is_finite_number(value) or not 0 <= value <= at_most or (positive and value == 0):
        bounds = ("above 0" if positive else "of at least 0") + (f" and at most {at_most}" * math.isfinite(at_most))
        raise OraRLError(f"{name} must be a finite number {bounds}, not {value!r}.")


def check_count(name: str, value: Any, *, at_least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise OraRLError(f"{name} must be a whole number of at least {at_least}, not {value!r}.")


def check_switch(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise OraRLError(f"{name} must be true or false, not {value!r}.")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise OraRLError(f"{name} cannot be {value!r}. {suggest(str(value), choices)}")


def check_path(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, str) and value):
        raise OraRLError(f"{name} must be one path, not {value!r}.")
