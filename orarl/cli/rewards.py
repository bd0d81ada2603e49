"""Loads the reward function and the tasks that a command's flags name."""

import argparse

from orarl.integrations.installed_host import load_verl_reward_function
from orarl.rewards.easyr1_reward import EasyR1RewardFunction
from orarl.rewards.reward_function import RewardFunction, find_function, load_module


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
