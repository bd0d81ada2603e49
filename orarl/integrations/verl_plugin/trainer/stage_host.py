"""verl's trainers as the host of the first stage. Each adds only its way to run agent loops and to read data."""

import abc
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray
from torch import Tensor
from verl.utils.dataset.rl_dataset import collate_fn

from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout.loops import describe_group, name_loop
from orarl.integrations.verl_plugin.startup.dataset_check import read_sample
from orarl.integrations.verl_plugin.startup.overrides import overridden
from orarl.models.passes.packing import TokenRow
from orarl.samples.sample import Sample
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.imitation.host import Host, Replayed, Reply, RunFacts
from orarl.training.imitation.worker import StageWorker
from orarl.training.rows import Prompt


class Ended(NamedTuple):
    """The row that an agent loop returned."""

    tokens: TokenRow
    own: Tensor  # marks the tokens of the model's own turns
    score: float


def collate(samples: Sequence[Sample]) -> dict[str, Any]:
    """Return the columns of a batch as verl's data loader would, with a new uid for each sample."""
    columns = collate_fn(
        [{name: value for name, value in sample.items() if name != "global_steps"} for sample in samples]
    )
    return {**columns, "uid": np.array([str(uuid.uuid4()) for _ in samples], dtype=object)}


class VerlHost(Host):
    def __init__(self, trainer: Any, facts: RunFacts) -> None:
        self._trainer, self.facts = trainer, facts
        self.is_awake = False  # whether the sampler holds its memory, and the actor's weights
        self._has_checked = False  # The first step of RL checks the fast paths again, on a whole group.

    @property
    def step(self) -> int:
        return int(self._trainer.global_steps)

    @step.setter
    def step(self, number: int) -> None:
        self._trainer.global_steps = number

    def wake(self) -> None:
        if not self.is_awake:
            self._trainer.checkpoint_manager.update_weights(self.step)
        self.is_awake = True

    def sleep(self) -> None:
        if self.is_awake:
            self._trainer.checkpoint_manager.sleep_replicas()
        self.is_awake = False

    def list_sources(self) -> list[str]:
        dataset = self._trainer.train_dataset
        table = getattr(dataset, "dataframe", None)  # A custom data set may have none.
        if "data_source" in getattr(table, "column_names", ()) and len(table) == len(dataset):  # type: ignore[arg-type]
            return list(map(str, dataset.dataframe["data_source"]))
        return [str(read_sample(dataset, number).get("data_source")) for number in range(len(dataset))]

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        return [read_sample(self._trainer.train_dataset, number) for number in numbers]

    def answer(self, samples: Sequence[Sample]) -> list[Reply | None]:
        self.wake()
        default = self._trainer.config.actor_rollout_ref.rollout.agent.default_agent_loop
        rows = self._run_loops([{**sample, "agent_name": sample.get("agent_name") or default} for sample in samples])
        return [None if row is None else Reply(row.score, row.tokens.response.tolist()) for row in rows]

    def replay(self, samples: Sequence[Sample], prompts: Sequence[Prompt]) -> list[Replayed]:
        groups = [describe_group(prompt, 0, stores_pixels=False) for prompt in prompts]
        pairs = zip(samples, groups, strict=True)
        rows = self._run_loops(
            [{**s, switch.GROUP_COLUMN: group, "agent_name": name_loop(group)} for s, group in pairs]
        )
        return list(map(_as_replayed, prompts, rows))

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.sleep()
        if method in (StageWorker.update, StageWorker.measure) and not self._has_checked:
            first = (args[0].demonstrations if method is StageWorker.update else args[0])[0]
            self._trainer.check_fast_paths([first.as_row(first.media and ray.get(first.media)).tokens])
            self._has_checked = True
        return self._trainer.actor_rollout_wg.call_stage(method.__name__, *args, **kwargs)[0]

    def validate(self, is_step: bool) -> dict[str, float]:
        self.wake()
        with overridden(self._trainer.config, {} if is_step else {"trainer.validation_data_dir": None}):
            return dict(self._trainer._validate())

    def log(self, metrics: dict[str, float]) -> None:
        self._trainer.logger.log(data=metrics, step=self.step)

    def save_step(self) -> None:
        self.sleep()
        self._trainer._save_checkpoint()

    def save_actor(self, folder: Path) -> None:
        self.sleep()
        self._trainer.actor_rollout_wg.save_checkpoint(str(folder))

    def load_actor(self, folder: Path) -> None:
        self.sleep()
        self._trainer.actor_rollout_wg.load_checkpoint(str(folder))

    @abc.abstractmethod
    def _run_loops(self, samples: Sequence[Sample]) -> list[Ended | None]:
        """Run one session of each sample's agent loop, as in validation. None stands for one that failed."""


def _as_replayed(prompt: Prompt, row: Ended | None) -> Replayed:
    if row is None:
        return Replayed(None, None)
    media = ray.put(row.tokens.media) if row.tokens.media else None  # Only the rank that trains on it fetches it.
    return Replayed(row.score, EncodedDemonstration.of_oracle(prompt.oracle.sample, row.tokens, row.own, media))
