"""Sends the tasks that a launcher script has registered to the Ray workers that it starts."""

import base64
import sys

import ray
from omegaconf import DictConfig, OmegaConf

from orarl.errors import OraRLError

OUR_REWARD_FILES = ("pkg://orarl", "pkg://orarl.tasks.registry")
_MOST_BYTES = 48_000  # Ray puts the environment on a command line
_ELSEWHERE = "Register them in the file that reward.custom_reward_function.path names, or through an entry point."


def ship_tasks(config: DictConfig) -> None:
    if "orarl.tasks.registry" not in sys.modules:
        return
    from orarl.tasks import plugins, registry

    tasks = {name: task for name, task in registry.users_tasks().items() if task is not plugins.installed.get(name)}
    reward_file = config.reward.custom_reward_function.path
    if not tasks or reward_file not in OUR_REWARD_FILES:
        return  # the user's own file registers them wherever it is loaded
    subject = f"The tasks {', '.join(tasks)} cannot reach Ray's workers"
    if ray.is_initialized():
        raise OraRLError(f"{subject}, because Ray has already started. {_ELSEWHERE}")
    try:
        pickled = ray.cloudpickle.dumps(tasks)
    except Exception as error:  # pickling the user's functions may raise anything
        raise OraRLError(f"{subject}: {error}. {_ELSEWHERE}") from error
    if len(pickled) > _MOST_BYTES:
        raise OraRLError(f"{subject}, because they hold {len(pickled)} bytes, over {_MOST_BYTES}. {_ELSEWHERE}")
    key = f"ray_kwargs.ray_init.runtime_env.env_vars.{plugins.VARIABLE}"
    OmegaConf.update(config, key, base64.b64encode(pickled).decode(), force_add=True)
