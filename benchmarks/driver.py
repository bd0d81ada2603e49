"""The driver's work in a step, from the scored rows to the workers' instructions, and at ten times the size.

python benchmarks/driver.py
"""

import functools
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from hardware import describe_cpu
from measuring import spread, time_in_turns
from small_model import make_tokenizer
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage
from verl.utils import seqlen_balancing

from orarl.config import read_settings
from orarl.models.passes.packing import TokenRow
from orarl.rewards.reward_function import RewardFunction
from orarl.training.demonstration_stream import DemonstrationStream, Encoder
from orarl.training.placement import Dealer, Split
from orarl.training.prompt_builder import PromptBuilder
from orarl.training.rows import RowKind, ScoredRows
from orarl.training.run import TrainingRun
from orarl.training.step import after_passes, before_passes

PROMPTS, ROLLOUTS, RANKS = 1024, 8, 8


def take_step(prompts: int) -> None:
    settings, model = read_settings(None), SimpleNamespace(tokenizer=make_tokenizer(["yes"]), generation_config=None)
    options: dict[str, Any] = {"max_tokens": 99, "template_options": {}, "uses_oracles": True, "teacher": None}
    builder = PromptBuilder(settings, model, RewardFunction(lambda **_: 1.0), **options)
    stream = DemonstrationStream(settings.objective.offline, Encoder(model, {}, 99), 1, None)
    run = TrainingRun(
        settings=settings,
        demonstrations=stream,
        prompts_per_update=prompts,
        folder="",
        memory=builder.memory,
        grpo=compute_grpo_outcome_advantage,
    )
    answer = {"data_source": "words", "reward_model": {"ground_truth": "yes yes yes"}}
    samples = [answer | {"raw_prompt": [{"role": "user", "content": str(number)}]} for number in range(prompts)]
    random, groups = np.random.default_rng(0), np.arange(prompts).repeat(ROLLOUTS + 1)
    kinds = [*[RowKind.SAMPLED] * ROLLOUTS, RowKind.ORACLE] * prompts
    scores = np.where([kind is RowKind.ORACLE for kind in kinds], 1, random.random(len(groups)))
    lengths = random.integers(300, 900, len(groups))
    prompt_lengths, row = np.full(len(groups), 200), TokenRow(torch.tensor([2]), torch.tensor([3, 1]))
    built = builder.allot(samples, ROLLOUTS).prompts
    rows = ScoredRows(built, groups, kinds, scores, lengths, prompt_lengths, lambda numbers: [row] * len(numbers))
    after_passes(run, before_passes(run, 1, rows, {}), Dealer(seqlen_balancing, Split(RANKS), True, True))


def main() -> None:
    ways = {f"{size} prompts": functools.partial(take_step, size) for size in (PROMPTS, 10 * PROMPTS)}
    seconds = time_in_turns(ways, repeats=7)
    print(describe_cpu())
    for name, values in seconds.items():
        print(f"{name:<16}{spread(values)} s")
    small, large = map(median, seconds.values())
    print(f"10 times the prompts take {large / small:.1f} times as long.")


if __name__ == "__main__":
    main()
