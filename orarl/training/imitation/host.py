"""What a host's trainer must provide so that the first stage can run on it."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from orarl.samples.sample import Sample
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.imitation.worker import StageWorker
from orarl.training.rows import Prompt
from orarl.training.run_record import RunRecord

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """The host's own settings, as far as the stage follows them."""

    steps: int
    prompts: int  # in each step
    rollouts: int  # for each prompt
    rate: float
    seed: int
    validates_every: int  # in steps. Below 1 means never, here and in `saves_every`.
    saves_every: int
    folder: Path  # where the checkpoints go
    model_config: Any  # the model's transformers config
    uses_lora: bool
    ranks: int  # the data-parallel ranks
    record: RunRecord
    fast_paths: str  # a sentence that says which are on
    obstacle: str = ""  # why the engine cannot run the stage, if it cannot


class Reply(NamedTuple):
    score: float
    tokens: list[int]


class Replayed(NamedTuple):
    score: float | BaseException | None  # as `Oracle.scored` takes it
    row: EncodedDemonstration | None


class Host(abc.ABC):
    facts: RunFacts
    step: int  # the number of the host's steps that have ended. The stage advances it for a step that it takes over.

    @abc.abstractmethod
    def list_sources(self) -> list[str]:
        """Return the data source of each training sample."""

    @abc.abstractmethod
    def read(self, numbers: Sequence[int]) -> list[Sample]:
        """Return the training samples at these positions."""

    @abc.abstractmethod
    def read_next_step(self) -> list[Sample]:
        """Take a step's samples from the host's own order of the data."""

    @abc.abstractmethod
    def answer(self, samples: Sequence[Sample]) -> list[Reply | None]:
        """Sample and score one response to each, as validation would. None stands for one that failed."""

    @abc.abstractmethod
    def replay(self, samples: Sequence[Sample], prompts: Sequence[Prompt]) -> list[Replayed]:
        """Score each prompt's oracle, and return it as the row that a step would train on."""

    @abc.abstractmethod
    def call(
        self,
        method: Callable[Concatenate[StageWorker, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Call a method of `StageWorker` on all ranks, with the sampler asleep, and return the first rank's result."""

    @abc.abstractmethod
    def validate(self, is_step: bool) -> dict[str, float]:
        """Return the metrics of the user's validation files. Only a step's validation may write the host's dump."""

    @abc.abstractmethod
    def log(self, metrics: dict[str, float]) -> None: ...

    @abc.abstractmethod
    def save_step(self) -> None:
        """Save one of the host's own checkpoints."""

    @abc.abstractmethod
    def save_actor(self, folder: Path) -> None:
        """Save the weights and the optimizer as the host does, but outside its rotation of checkpoints."""

    @abc.abstractmethod
    def load_actor(self, folder: Path) -> None: ...
