"""Checks verl's training data, and gives its samples to the shared `PromptBuilder`."""

import functools
import itertools
from typing import Any

from omegaconf import DictConfig
from verl.trainer.ppo.utils import create_rl_sampler

from orarl.config import Settings
from orarl.data.samples import Sample
from orarl.data.schema import is_prepared
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.startup.media_check import check_media, require_processor
from orarl.integrations.verl_plugin.startup.overrides import has_own_reward
from orarl.integrations.verl_plugin.startup.reward_manager import ManagedRewardFunction
from orarl.integrations.verl_plugin.switch import SINGLE_TURN_LOOP, uses_oracles
from orarl.oracles.finding import check_oracle_key
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.training.prompt_builder import SAMPLES_CHECKED, PromptBuilder
from orarl.training.rows import Prompt


class VerlPrompts(PromptBuilder):
    def __init__(
        self, config: DictConfig, settings: Settings, model: Any, teacher: TeacherPrompts | None = None
    ) -> None:
        """`model` is verl's config of the student, with its tokenizer."""
        self._managed = ManagedRewardFunction(config, model.tokenizer, settings.time.reward_timeout)
        super().__init__(
            settings,
            model,
            self._managed,
            max_tokens=config.actor_rollout_ref.rollout.response_length,
            template_options=config.data.apply_chat_template_kwargs,
            uses_oracles=uses_oracles(config),
            teacher=teacher,
        )
        self._config = config
        self._model = model

    def check(self, dataset: Any) -> None:
        """Raise if the size, the schema or the first samples show that the data as a whole is wrong."""
        needed = 1 if self._config.trainer.val_only else self._config.data.train_batch_size
        if len(dataset) < needed:
            raise OraRLError(
                f"data.train_batch_size={needed} exceeds the {len(dataset)} training samples, "
                "so no step would run. Lower it."
            )
        table = getattr(dataset, "dataframe", None)  # a custom data set may have none
        if getattr(dataset, "processor", True) is None and table is not None and _names_media(dataset):
            require_processor(self._model)
        samples = [read_sample(dataset, number) for number in range(min(len(dataset), SAMPLES_CHECKED))]
        # The schema counts too, because a sample whose extra_info is null lacks that column's fields.
        check_oracle_key([samples[0], getattr(table, "features", {})], self._settings.oracle)
        self._check_reward_function(samples)
        check_media(samples, dataset, self._model, self._config)
        if not self._config.trainer.val_only:
            self.choose_writers(table, len(dataset), functools.partial(read_sample, dataset))
        self.check_for_teacher(samples)

    def score_first_oracles(self, dataset: Any, count: int) -> list[Prompt]:
        """Return the first `count` prompts in the order of training, each with the verdict on its oracle."""
        numbers = list(itertools.islice(create_rl_sampler(self._config.data, dataset), count))
        prompts = []
        for start in range(0, len(numbers), SAMPLES_CHECKED):
            samples = [read_sample(dataset, number) for number in numbers[start : start + SAMPLES_CHECKED]]
            prompts += self.build_scored(samples, self._managed.call_manager, to_imitate=True)
        return prompts

    def find_loop(self, sample: Sample) -> str:
        name = sample.get("agent_name") or self._config.actor_rollout_ref.rollout.agent.default_agent_loop
        return "" if name == SINGLE_TURN_LOOP else str(name)

    def _check_reward_function(self, samples: list[Sample]) -> None:
        is_rewarded = self._uses_oracles or self._settings.objective.opd.task_weight
        if is_rewarded and any(map(is_prepared, samples)) and not has_own_reward(self._config):
            raise OraRLError(
                "The data comes from `orarl data prepare`, and verl's own reward function cannot score it. "
                "Add +orarl=tasks, or with other presets +orarl=[tasks,NAME]."
            )


def read_sample(dataset: Any, number: int) -> Sample:
    try:
        return dataset[number]
    except (KeyError, TypeError, AssertionError) as error:
        raise OraRLError(
            f"verl cannot read row {number + 1} of the training data, as it stands after any filtering: {error!r}. "
            "A row needs a `prompt` that lists messages, each with a `role` and a `content`."
        ) from error


def _names_media(dataset: Any) -> bool:
    first = dataset.dataframe[:SAMPLES_CHECKED]
    return any(any(first.get(getattr(dataset, key, None)) or ()) for key in ("image_key", "video_key"))
