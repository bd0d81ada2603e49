"""Runs the reward function behind verl's reward manager in the driver, without Ray, a GPU or the model's weights."""

import asyncio
import contextlib
import copy
import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from verl import DataProto
from verl.trainer.ppo.reward import load_reward_manager
from verl.utils.dataset.rl_dataset import collate_fn
from verl.utils.import_utils import load_extern_object
from verl.utils.reward_score import default_compute_score

from orarl.config import REWARD_TIMEOUT
from orarl.integrations.verl_plugin.startup.overrides import overridden
from orarl.integrations.verl_plugin.startup.patches import TOOLS_APART
from orarl.oracles.oracle import Oracle
from orarl.rewards.failures import Hung, as_score, check_signature
from orarl.rewards.reward_function import RewardFunction, shared_event_loop
from orarl.samples.sample import Sample, question_text

_PLAIN_MANAGERS = ("naive", "dapo", "remote")  # They call a function with the four usual arguments.
_AT_ONCE = min(32, (os.cpu_count() or 1) + 4)  # as many as asyncio gives the manager in a step


class ManagedRewardFunction(RewardFunction):
    """The manager adds `reward_kwargs` and its own arguments, so the function gets what it will get in a step."""

    def __init__(self, config: DictConfig, tokenizer: Any, timeout: float = REWARD_TIMEOUT) -> None:
        """Load the user's file, which also runs its `register_task` calls in this process."""
        custom = config.reward.custom_reward_function
        with _tools_apart():
            function = load_extern_object(custom.path, custom.name) if custom.path else default_compute_score
        super().__init__(function, needs_reward_model=bool(config.reward.reward_model.enable), timeout=timeout)
        manager = config.reward.reward_manager
        if manager.source == "register" and manager.name in _PLAIN_MANAGERS and not self.needs_reward_model:
            check_signature(function, custom.get("reward_kwargs") or () if custom.path else ())
        self._threads = asyncio.Semaphore(_AT_ONCE)
        self._config = config
        self._tokenizer = tokenizer

    def score(self, sample: Sample, response: str) -> float:
        response_ids = self._tokenizer.encode(response, add_special_tokens=False)
        return shared_event_loop().run_until_complete(self._score_tokens(sample, response_ids))

    def call_manager(self, samples: Sequence[Sample], oracles: Sequence[Oracle]) -> list[float | BaseException]:
        """Return each oracle's score, or the error that the reward function raised on it."""

        async def score_all() -> list[float | BaseException]:
            _ = self._manager  # a manager that cannot load is no fault of an oracle
            calls = map(self._score_tokens, samples, [oracle.token_ids for oracle in oracles])
            return await asyncio.gather(*calls, return_exceptions=True)

        return shared_event_loop().run_until_complete(score_all())

    async def _score_tokens(self, sample: Sample, response_ids: list[int]) -> float:
        row = _as_rollout(sample, response_ids, self._tokenizer)
        async with self._threads:
            call = asyncio.ensure_future(self._manager.run_single(row))
            await asyncio.wait([call], timeout=self.timeout)
        with self.hangs.watching():
            if call.cancel():  # It has not ended.
                raise Hung.after(self.timeout)
        return as_score(call.result()["reward_score"])

    @functools.cached_property
    def _manager(self) -> Any:
        """Read this only inside the event loop, because a manager keeps the loop in which it was built."""
        is_remote = self._config.reward.reward_manager.name == "remote"  # the `naive` one, in Ray actors of its own
        with overridden(self._config, {"reward.reward_manager.name": "naive"} if is_remote else {}), _tools_apart():
            return load_reward_manager(
                self._config, self._tokenizer, reward_router_address=None, reward_model_tokenizer=None
            )


def max_length_penalty(config: DictConfig) -> float:
    """Return what the overlong buffer of verl's DAPO reward manager takes off a response of the full length."""
    buffer = OmegaConf.select(config, "reward.reward_kwargs.overlong_buffer_cfg")
    applies = config.reward.reward_manager.name == "dapo" and buffer is not None and buffer.enable
    return float(buffer.penalty_factor) if applies else 0.0


def _tools_apart() -> contextlib.AbstractContextManager[None]:
    return TOOLS_APART.during(importlib.import_module(TOOLS_APART.target), FUNCTION_TOOL_REGISTRY={})


def _as_rollout(sample: Sample, response_ids: list[int], tokenizer: Any) -> DataProto:
    """Return the row that verl's agent loop would hand to a reward manager. Its prompt has only the text's tokens."""
    prompt_ids = tokenizer.encode(question_text(sample), add_special_tokens=False)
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
    columns = collate_fn([copy.deepcopy(dict(sample)) | extras])  # a copy, because managers write into extra_info
    arrays = {name: column for name, column in columns.items() if isinstance(column, np.ndarray)}
    return DataProto.from_dict(tensors, arrays)
