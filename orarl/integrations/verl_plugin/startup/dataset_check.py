"""Checks verl's training data and finds its reward function, for the shared `PromptBuilder`."""

from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.utils.import_utils import load_extern_object
from verl.utils.reward_score import default_compute_score

from orarl.config import Settings
from orarl.data.samples import Sample, describe
from orarl.data.schema import is_prepared
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.startup.media_check import check_media, require_processor
from orarl.integrations.verl_plugin.switch import SINGLE_TURN_LOOP, uses_oracles
from orarl.oracles.finding import check_oracle_key
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.training.prompt_builder import SAMPLES_CHECKED, PromptBuilder
from orarl.training.screening import Prompt


class VerlPrompts(PromptBuilder):
    def __init__(
        self, config: DictConfig, settings: Settings, model: Any, teacher: TeacherPrompts | None = None
    ) -> None:
        """`model` is verl's config of the student, with its tokenizer."""
        super().__init__(
            settings,
            model,
            _load_scorer(config),
            max_tokens=config.actor_rollout_ref.rollout.response_length,
            template_options=config.data.apply_chat_template_kwargs,
            uses_oracles=uses_oracles(config),
            teacher=teacher,
        )
        self._needed_samples = 1 if config.trainer.val_only else config.data.train_batch_size
        self._config, self._model = config, model

    def check(self, dataset: Any) -> None:
        """Refuse what its size, its schema and its first samples show to be wrong with the data as a whole."""
        if len(dataset) < self._needed_samples:
            raise OraRLError(
                f"data.train_batch_size={self._needed_samples} exceeds the {len(dataset)} training samples, "
                "so no step would run. Lower it."
            )
        # A sample whose extra_info is null lacks that column's fields. A custom data set may have no schema.
        schema = getattr(getattr(dataset, "dataframe", None), "features", {})
        if getattr(dataset, "processor", True) is None and _names_media(dataset):
            require_processor(self._model)
        samples = [read_sample(dataset, number) for number in range(min(len(dataset), SAMPLES_CHECKED))]
        check_oracle_key([samples[0], schema], self._settings.oracle)
        _check_agent(samples[0])
        self._check_scorer(samples)
        check_media(samples, dataset, self._model, self._config)
        self.check_for_teacher(samples)

    def build(self, sample: Sample) -> Prompt:
        _check_agent(sample)
        return super().build(sample)

    def _check_scorer(self, samples: list[Sample]) -> None:
        is_rewarded = self._uses_oracles or self._settings.objective.opd.task_weight
        if any(map(is_prepared, samples)) and self._scorer is default_compute_score and is_rewarded:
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
    rows = getattr(dataset, "dataframe", None)
    columns = [getattr(dataset, key, None) for key in ("image_key", "video_key")]
    return rows is not None and any(any(rows[:SAMPLES_CHECKED].get(column) or ()) for column in columns)


def _check_agent(sample: Sample) -> None:
    if sample.get("agent_name") not in (None, SINGLE_TURN_LOOP):
        raise OraRLError(
            f"[{describe(sample)}] has agent_name={sample['agent_name']}, but an oracle is a single turn. "
            f"Remove that column, or set it to {SINGLE_TURN_LOOP}."
        )


def _load_scorer(config: DictConfig) -> Any:
    """The run's reward function. Loading the user's file also runs its `register_task` calls in this process."""
    custom = config.reward.custom_reward_function
    return load_extern_object(custom.path, custom.name) if custom.path else default_compute_score


def max_length_penalty(config: DictConfig) -> float:
    """What the overlong buffer of verl's DAPO reward manager takes off a response of the full length."""
    buffer = OmegaConf.select(config, "reward.reward_kwargs.overlong_buffer_cfg")
    applies = config.reward.reward_manager.name == "dapo" and buffer is not None and buffer.enable
    return float(buffer.penalty_factor) if applies else 0.0
