"""Every change that the launcher makes to EasyR1's modules and objects. Each lasts for one call.

Each function states its target, its reason, and what would make it unnecessary.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import ray
from verl.trainer import data_loader, main, ray_trainer

from orarl.integrations.patching import replaced

Patch = contextlib.AbstractContextManager[None]


def main_with(config: type, runner: type) -> Patch:
    """Target: `PPOConfig` and `Runner` of `verl.trainer.main`, in the launcher.

    Reason: `main` names them, and refuses keys that its config lacks. Unnecessary once it takes them as arguments.
    """
    return replaced(main, PPOConfig=config, Runner=ray.remote(num_cpus=1)(runner))


@contextlib.contextmanager
def runner_with(dataset: type, on_reading: Callable[[Any], None], **classes: type) -> Iterator[None]:
    """Target: `RLHFDataset`, and `create_dataloader` and these `classes` of `main`, in the trainer's process.

    Reason: `Runner.run` names them, and has no hook between reading the data and starting the workers. Unnecessary once
    it takes them as arguments.
    """

    def create_dataloader(*args: Any) -> Any:
        with replaced(data_loader, RLHFDataset=dataset):
            loaders = data_loader.create_dataloader(*args)
        on_reading(loaders[0].dataset)
        return loaders

    with replaced(main, create_dataloader=create_dataloader, **classes):
        yield


@contextlib.contextmanager
def fit_with(workers: Any, compute_advantage: Callable[..., Any], **calls: Callable[..., Any]) -> Iterator[None]:
    """Target: `compute_advantage`, and these `calls` of the trainer's worker group, during `fit`.

    Reason: it gives one batch to every stage and to its metrics. Unnecessary once those stages are methods.
    """
    with replaced(workers, **calls), replaced(ray_trainer, compute_advantage=compute_advantage):
        yield
