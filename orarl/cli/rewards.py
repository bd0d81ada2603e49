"""Loads the reward function and the tasks that a command's flags name."""

import argparse

from orarl.integrations.installed_host import load_verl_reward_function
from orarl.rewards.reward_function import RewardFunction, find_function, load_module


def load_reward(options: argparse.Namespace) -> RewardFunction:
    for path in options.register:
        load_module(path)
    if not options.reward:
        return RewardFunction(None, options.reward_kwargs, load_verl_reward_function)
    function = find_function(load_module(options.reward), options.reward, options.reward_name)
    return RewardFunction(function, options.reward_kwargs)
