"""Carries an error from an agent loop to the V1 trainer's watchdog. That trainer would only log it and drop the row."""

import contextlib
from collections.abc import Iterator

from orarl.errors import OraRLError

_causes: list[str] = []  # in this process


@contextlib.contextmanager
def ending_the_run() -> Iterator[None]:
    try:
        yield
    except OraRLError as error:
        _causes.append(str(error))
        raise


def find_cause(_: object) -> str | None:
    """Ray calls this inside an actor, with the actor."""
    return next(iter(_causes), None)
