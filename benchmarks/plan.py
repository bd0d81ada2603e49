"""`plan_step` against verl's GRPO estimator alone, and at ten times the size.

python benchmarks/plan.py
"""

import functools
import uuid
from statistics import median

import numpy as np
import torch
from hardware import describe_cpu
from measuring import spread, time_in_turns
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage

from orarl import OraRLConfig, plan_step

GROUPS, ROLLOUTS = 4096, 8


def make_columns(groups: int, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rewards, ids as verl has them, and the oracle flags."""
    ids = np.array([str(uuid.UUID(int=number)) for number in range(groups)], dtype=object).repeat(rows)
    return np.random.default_rng(0).random(len(ids)), ids, np.tile(np.arange(rows) == ROLLOUTS, groups)


def main() -> None:
    rewards, ids, _ = make_columns(GROUPS, ROLLOUTS)
    scores = torch.tensor(rewards).float()[:, None]  # one token a row, which favours verl
    ways = {"verl": functools.partial(compute_grpo_outcome_advantage, scores, torch.ones_like(scores), ids)}
    for groups in (GROUPS, 10 * GROUPS):
        ways[f"plan_step, {groups} groups"] = functools.partial(
            plan_step, *make_columns(groups, ROLLOUTS + 1), OraRLConfig()
        )
    seconds = time_in_turns(ways, repeats=15)
    print(describe_cpu())
    for name, values in seconds.items():
        print(f"{name:<25}{spread(values, 1000)} ms")
    verl, ours, larger = map(median, seconds.values())
    print(f"{verl / ours:.1f} times as fast as verl. 10 times the groups take {larger / ours:.1f} times as long.")


if __name__ == "__main__":
    main()
