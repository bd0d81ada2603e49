"""Scores oracles with the run's own reward function, in this process: without Ray, a GPU or the model's weights."""

import asyncio
import copy
import dataclasses
import itertools
import logging
import math
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from verl import DataProto
from verl.trainer.ppo.reward import load_reward_manager
from verl.trainer.ppo.utils import create_rl_sampler
from verl.utils.dataset.rl_dataset import collate_fn

from orarl.data.samples import Sample, message_text
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.startup.dataset_check import read_sample
from orarl.integrations.verl_plugin.startup.overrides import overridden
from orarl.training.prompt_builder import PromptBuilder
from orarl.training.screening import Prompt

logger = logging.getLogger(__name__)

_AT_ONCE = 64


def score_first_oracles(
    config: DictConfig, builder: PromptBuilder, dataset: Any, tokenizer: Any, count: int
) -> list[Prompt]:
    """The first `count` samples in the order of training, each with its oracle scored or marked as bad."""
    numbers = list(itertools.islice(create_rl_sampler(config.data, dataset), count))
    return asyncio.run(_score_all(config, builder, dataset, tokenizer, numbers))


async def _score_all(
    config: DictConfig, builder: PromptBuilder, dataset: Any, tokenizer: Any, numbers: list[int]
) -> list[Prompt]:
    # The `remote` manager is the `naive` one in Ray actors of its own.
    is_remote = config.reward.reward_manager.name == "remote"
    with overridden(config, {"reward.reward_manager.name": "naive"} if is_remote else {}):
        manager = load_reward_manager(config, tokenizer, reward_router_address=None, reward_model_tokenizer=None)
    errors: set[type] = set()

    async def score(number: int) -> Prompt:
        sample = read_sample(dataset, number)
        prompt = builder.build(sample)
        if prompt.oracle.fault is not None:
            return prompt
        row, reward = _as_rollout(sample, prompt.oracle.token_ids, tokenizer), None
        try:
            reward = float((await manager.run_single(row))["reward_score"])
        except Exception as error:  # the user's function may raise anything
            if type(error) not in errors:
                errors.add(type(error))
                logger.exception("orarl: the reward function failed on the oracle of [%s].", prompt.oracle.sample)
        if reward is not None and not math.isfinite(reward):
            raise OraRLError(f"The reward function gives the oracle of [{prompt.oracle.sample}] a score of {reward}.")
        return dataclasses.replace(prompt, oracle=prompt.oracle.scored(reward, prompt.reward_range[0]))

    prompts: list[Prompt] = []
    for start in range(0, len(numbers), _AT_ONCE):
        prompts += await asyncio.gather(*map(score, numbers[start : start + _AT_ONCE]))
    return prompts


def _as_rollout(sample: Sample, response_ids: list[int], tokenizer: Any) -> DataProto:
    """What verl's agent loop hands to a reward manager. The prompt's tokens are those of its text alone."""
    prompt_ids = tokenizer.encode("\n".join(map(message_text, sample["raw_prompt"])), add_special_tokens=False)
    tokens = torch.tensor([[*prompt_ids, *response_ids]])
    tensors = {
        "prompts": tokens[:, : len(prompt_ids)],
        "responses": tokens[:, len(prompt_ids) :],
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "position_ids": torch.arange(tokens.shape[1])[None],
    }
    fields = {"turn_scores": [], "tool_rewards": [], "raw_prompt": sample["raw_prompt"]}
    fields |= dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), 0)
    extras = {"uid": "orarl-check", "session_id": 0, "global_steps": 1, "tool_extra_fields": fields}
    extras |= {"__num_turns__": 2, "prompt_len": len(prompt_ids), "response_len": len(response_ids)}
    columns = collate_fn([copy.deepcopy(dict(sample)) | extras])  # managers write into extra_info
    return DataProto.from_dict(tensors, {name: v for name, v in columns.items() if isinstance(v, np.ndarray)})
