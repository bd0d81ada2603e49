"""Ends a V1 run whose helper has died, or has met a fault that no later row would escape.

verl's trainer would wait for a dead helper for ever, in calls that have no timeout.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray

from orarl.integrations.verl_plugin.rollout.requests import find_cause

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKS = 2.0
_SECONDS_TO_DELIVER_THE_LOG = 3.0


@contextlib.contextmanager
def watching(helpers: Mapping[str, Sequence[Any]]) -> Iterator[None]:
    """Exit this process, and with it the run, if one of the Ray actors in `helpers`, listed by their kind, fails."""
    done = threading.Event()
    actors = [(kind, actor) for kind, of_kind in helpers.items() for actor in of_kind]
    threading.Thread(target=_watch, args=(actors, done), name="orarl-watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _watch(actors: Sequence[tuple[str, Any]], done: threading.Event) -> None:
    pings = {actor.__ray_call__.remote(find_cause): (kind, actor) for kind, actor in actors}
    while not done.wait(_SECONDS_BETWEEN_CHECKS):
        answered, _ = ray.wait(list(pings), num_returns=len(pings), timeout=0)  # a busy actor may take its time
        for ping in answered:
            kind, actor = pings.pop(ping)
            try:
                cause = ray.get(ping)
            except ray.exceptions.ActorUnavailableError:
                cause = None  # Ray cannot tell yet
            except ray.exceptions.ActorDiedError as error:
                cause = f"verl's {kind} has died, so the run ends. {error}"
            if cause is not None:
                if not done.is_set():
                    logger.error("orarl: %s", cause)
                if not done.wait(_SECONDS_TO_DELIVER_THE_LOG):
                    os._exit(1)  # the main thread may be where no exception can reach it
                return
            pings[actor.__ray_call__.remote(find_cause)] = kind, actor
