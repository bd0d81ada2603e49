"""The flags by which a command gets the user's reward function and tasks."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from orarl.cli.arguments import json_object

if TYPE_CHECKING:
    from orarl.rewards.reward_function import RewardFunction


def add_reward_flags(add: Callable[..., Any]) -> None:
    add("--reward", metavar="FILE.py", help="a reward function (default: orarl's for its tasks, else verl's)")
    add("--register", action="append", default=[], metavar="FILE.py", help="runs first, for the tasks it registers")
    add("--reward-name", default="compute_score", metavar="NAME", help="(default: %(default)s)")
    add("--reward-kwargs", type=json_object, default={}, metavar="JSON", help="further arguments of the function")


def load_reward(options: argparse.Namespace) -> "RewardFunction":
    from orarl.integrations.installed_host import load_verl_reward_function
    from orarl.rewards.reward_function import RewardFunction, find_function, load_module

    for path in options.register:
        load_module(path)
    if not options.reward:
        return RewardFunction(None, options.reward_kwargs, load_verl_reward_function)
    function = find_function(load_module(options.reward), options.reward, options.reward_name)
    return RewardFunction(function, options.reward_kwargs)
