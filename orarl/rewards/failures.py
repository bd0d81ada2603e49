"""The ways in which a reward function fails without raising. Each becomes an error, so that all take the same path."""

import contextlib
import inspect
import math
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsFloat

from orarl.config import PREFIX
from orarl.errors import OraRLError, excerpt

_MOST_HANGS = 3  # in a row


class NoScore(RuntimeError):
    """The function gave one response no score. The message is a clause."""


class Hung(NoScore):
    @classmethod
    def after(cls, seconds: float) -> "Hung":
        return cls(f"the reward function gave no score within {seconds:g} s ({PREFIX}.time.reward_timeout)")


class UnusableFunction(OraRLError):
    """The function can score no response at all."""


def describe_failure(error: BaseException) -> str:
    """Return a clause that says why a response has no score."""
    return str(error) if isinstance(error, NoScore) else f"the reward function raised {excerpt(error)}"


def as_score(value: Any) -> float:
    """Return a finite number as a float, and raise for anything else, such as None, NaN or the text "1.0"."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, SupportsFloat) and not isinstance(value, str) and math.isfinite(score := float(value)):
            return score
    raise NoScore(f"the reward function returned {excerpt(value)}, and a score must be a finite number")


def check_signature(function: Callable[..., Any], options: Iterable[str]) -> None:
    """Raise unless the function takes the keyword arguments that verl gives it, and these further ones."""
    names = ["data_source", "solution_str", "ground_truth", "extra_info", *options]
    signature = inspect.signature(function)
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        name = getattr(function, "__name__", "compute_score")
        raise UnusableFunction(
            f"verl cannot call the reward function {name}{signature}: {error}. "
            f"Define it as: def {name}({', '.join(dict.fromkeys(names))}, **kwargs)"
        ) from None


class HangCounter:
    """Stops a check whose function hangs on everything, since each further response would cost the whole wait."""

    def __init__(self) -> None:
        self._in_a_row = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except Hung as error:
            self._in_a_row += 1
            if self._in_a_row >= _MOST_HANGS:
                raise UnusableFunction(f"{_MOST_HANGS} times in a row, {error}. Repair it, or allow it more.") from None
            raise
        self._in_a_row = 0


class _Interrupt(BaseException):
    """This passes through the `except Exception` of a user's function."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Interrupt a call that takes too long. There is no limit with 0, or in a thread that gets no signals."""
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _Interrupt

    earlier = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _Interrupt:
        raise Hung.after(seconds) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
