"""Sees to it that every node of a Ray cluster has the launcher's orarl, and the tasks that the launcher registered."""

import base64
import sys
from collections.abc import Callable

import ray
from omegaconf import DictConfig, OmegaConf
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orarl.errors import OraRLError

_OUR_REWARD_FILES = ("pkg://orarl", "pkg://orarl.tasks.registry")
_MOST_BYTES = 48_000  # Ray puts the environment on a command line
_ELSEWHERE = "Register them in the file that reward.custom_reward_function.path names, or through an entry point."


def check_nodes() -> None:
    """Ask each node that can run verl's processes, in the job's own runtime environment."""
    describe = _make_probe()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    probe = ray.remote(num_cpus=0)(describe)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = ray.get([probe.options(scheduling_strategy=place).remote() for place in places])
    expected = describe()
    problems = [
        f"Node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}, id {node['NodeID'][:8]}) has {answer}."
        for node, answer in zip(nodes, answers, strict=True)
        if answer != expected
    ]
    if problems:
        summary = (
            f"The launcher has {expected}, but not every node does. "
            "Install the same on all of them, or ship the wheel with scripts/submit.sh --wheel."
        )
        raise OraRLError("\n- ".join([summary, *problems]))


def _make_probe() -> Callable[[], str]:
    """Return a nested function, which Ray sends as code to nodes that lack this module. It must use no global."""

    def describe_installation() -> str:
        import hashlib
        import importlib.metadata
        import importlib.util
        import os
        import pathlib

        plugins = importlib.metadata.entry_points(group="verl.plugins")
        plugin = next((plugin for plugin in plugins if plugin.name == "orarl"), None)
        spec = importlib.util.find_spec("orarl") and importlib.util.find_spec("orarl.errors")
        if plugin is None or plugin.dist is None or spec is None or spec.origin is None:
            return "no orarl"
        allowed = os.environ.get("VERL_USE_EXTERNAL_PLUGINS", "auto").strip().lower()
        if allowed != "auto" and "orarl" not in map(str.strip, allowed.split(",")):
            return f"VERL_USE_EXTERNAL_PLUGINS={allowed}, which keeps verl from loading orarl"
        # Two checkouts can differ and still have one version number.
        sources = sorted(pathlib.Path(spec.origin).parent.rglob("*.py"))
        digest = hashlib.sha256("".join(path.read_text(encoding="utf-8") for path in sources).encode()).hexdigest()
        verl = next((found.version for found in importlib.metadata.distributions(name="verl")), "missing")
        return f"orarl {plugin.dist.version} (code {digest[:8]}) and verl {verl}"

    return describe_installation


def ship_tasks(config: DictConfig) -> None:
    if "orarl.tasks.registry" not in sys.modules:
        return
    from orarl.tasks import plugins, registry

    tasks = {name: task for name, task in registry.users_tasks().items() if task is not plugins.installed.get(name)}
    reward_file = config.reward.custom_reward_function.path
    if not tasks or reward_file not in _OUR_REWARD_FILES:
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
