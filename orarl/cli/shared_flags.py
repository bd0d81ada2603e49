"""Loads what the flags of several commands name: the reward function, the tasks, and the server that answers."""

import argparse
import os
from typing import TYPE_CHECKING

from orarl.errors import OraRLError
from orarl.integrations.installed_host import load_verl_reward_function
from orarl.models.response_form import ThinkBlock
from orarl.rewards.easyr1_reward import EasyR1RewardFunction
from orarl.rewards.reward_function import RewardFunction, find_function, load_module

if TYPE_CHECKING:  # It loads torch, which scoring a file of predictions does not need.
    from orarl.toolkit.generate.chat_server import ChatServer


def load_reward(options: argparse.Namespace, is_for_easyr1: bool = False) -> RewardFunction:
    for path in options.register:
        load_module(path)
    if not options.reward or (is_for_easyr1 and options.reward == "orarl"):
        return RewardFunction(None, options.reward_kwargs, load_verl_reward_function)
    if is_for_easyr1:
        if ".py:" in options.reward:
            options.reward, options.reward_name = options.reward.rsplit(":", 1)
        return EasyR1RewardFunction(options.reward, options.reward_name, options.reward_kwargs)
    function = find_function(load_module(options.reward), options.reward, options.reward_name)
    return RewardFunction(function, options.reward_kwargs)


def choose_temperature(options: argparse.Namespace, of_several: float) -> float:
    if options.samples > 1 and options.temperature == 0:
        raise OraRLError(f"At --temperature 0, all of the --samples {options.samples} would be the same response.")
    if options.temperature is not None:
        return options.temperature
    return of_several if options.samples > 1 else 0.0


def connect(options: argparse.Namespace, model: str, temperature: float, block: ThinkBlock | None) -> "ChatServer":
    from orarl.toolkit.generate.chat_server import ChatServer

    if "chat_template" in options.chat_template_kwargs:
        raise OraRLError(
            "A server keeps its own chat template. Start it with that one, as by vllm serve --chat-template."
        )
    if options.api_key_env is not None and not os.environ.get(options.api_key_env):
        raise OraRLError("--api-key-env takes the name of an environment variable, and that one is not set.")
    key = os.environ[options.api_key_env].strip() if options.api_key_env else None
    return ChatServer(options.server, model, key, options.chat_template_kwargs, options.max_tokens, temperature, block)
