"""Ends a V1 run whose worker has died. verl polls for finished rollouts, and would wait for ever."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray

_SECONDS_BETWEEN_CHECKS = 2.0


def watch_while_sampling(replay_buffer: Any, workers: Mapping[str, Sequence[Any]]) -> None:
    """Make the buffer's wait raise once one of the Ray actors in `workers`, listed by their kind, is dead."""
    wait = replay_buffer._wait_for_next_poll
    pings: dict[Any, str] = {}  # not yet answered; a busy worker may take as long as it likes
    next_round = 0.0

    def check_and_wait(*args: Any, **kwargs: Any) -> Any:
        nonlocal next_round
        for ping in ray.wait(list(pings), num_returns=len(pings), timeout=0)[0] if pings else ():
            kind = pings.pop(ping)
            try:
                ray.get(ping)
            except ray.exceptions.ActorDiedError as error:
                raise RuntimeError(f"One of verl's {kind} workers has died, so the step cannot end.") from error
            except ray.exceptions.ActorUnavailableError:
                continue  # Ray cannot tell yet; the next round asks again
        if time.monotonic() >= next_round:
            next_round = time.monotonic() + _SECONDS_BETWEEN_CHECKS
            pings.update({actor.__ray_ready__.remote(): kind for kind, actors in workers.items() for actor in actors})
        return wait(*args, **kwargs)

    replay_buffer._wait_for_next_poll = check_and_wait
