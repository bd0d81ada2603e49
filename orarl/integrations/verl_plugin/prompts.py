"""Gives each of verl's training samples its oracle, written for the reward function of this run."""

import logging
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.utils.import_utils import load_extern_object
from verl.utils.reward_score import default_compute_score

from orarl.config import PREFIX, Settings
from orarl.data.prepared import is_prepared
from orarl.errors import OraRLError
from orarl.integrations.oracle_row import Fault, Oracle, build_oracle
from orarl.integrations.oracle_text import (
    OracleText,
    Sample,
    check_oracle_key,
    describe,
    find_oracle_text,
    message_text,
)
from orarl.integrations.planner import Prompt
from orarl.integrations.teacher_prompt import TeacherPrompts
from orarl.integrations.turns import find_turn_end, starts_in_think_block
from orarl.integrations.verl_plugin.host import SINGLE_TURN_LOOP, uses_oracles
from orarl.integrations.verl_plugin.media_check import check_media, require_processor
from orarl.integrations.verl_plugin.stock_data import find_stock_format
from orarl.integrations.verl_plugin.writers import choose_writer
from orarl.tasks.formats import END_THINK, THINK

logger = logging.getLogger(__name__)

_SAMPLES_CHECKED = 64


class PromptBuilder:
    def __init__(
        self, config: DictConfig, settings: Settings, model: Any, teacher: TeacherPrompts | None = None
    ) -> None:
        """`model` is verl's config of the student, with its tokenizer."""
        self._settings, self._teacher, self._uses_oracles = settings, teacher, uses_oracles(config)
        self._needs_text = self._uses_oracles or (teacher is not None and teacher.template is not None)
        self._tokenizer = tokenizer = model.tokenizer
        self._turn_end = find_turn_end(tokenizer, model.generation_config)
        self._in_think_block = starts_in_think_block(tokenizer, config.data.apply_chat_template_kwargs)
        self._warned_of_open_block = False
        self._needed_samples = 1 if config.trainer.val_only else config.data.train_batch_size
        self._max_tokens = config.actor_rollout_ref.rollout.response_length
        self._scorer = _load_scorer(config)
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
        samples = [read_sample(dataset, number) for number in range(min(len(dataset), _SAMPLES_CHECKED))]
        check_oracle_key([samples[0], schema], self._settings.oracle)
        _check_agent(samples[0])
        self._check_scorer(samples)
        check_media(samples, dataset, self._model, self._config)
        if self._teacher is not None:
            prompts = [self.build(sample) for sample in samples]
            lacking = [prompt.oracle for prompt in prompts if prompt.teacher_prompt is None]
            if self._teacher.template is not None and 2 * len(lacking) > len(prompts):
                raise OraRLError(
                    f"{len(lacking)} of the first {len(prompts)} samples have no annotation for teacher.template. "
                    f"For example, {lacking[0]}. Put it in extra_info.oracle, or set {PREFIX}.oracle.key."
                )

    def build(self, sample: Sample) -> Prompt:
        _check_agent(sample)
        data_source = str(sample.get("data_source"))
        stock = find_stock_format(data_source)
        text = self._find_text(sample) if self._needs_text else OracleText("", "none is needed")
        oracle = Oracle(describe(sample), text, [], fault=Fault.MISSING)
        if self._uses_oracles:
            oracle = self._build_oracle(sample, text)
        reward_range = self._settings.method.reward_range
        if stock is not None and self._scorer is default_compute_score and not self._settings.has_reward_range:
            reward_range = stock.reward_range
        teacher_prompt = None if self._teacher is None else self._teacher.build(sample, text)
        question = "\n".join(map(message_text, sample["raw_prompt"]))
        return Prompt(oracle, reward_range, data_source, teacher_prompt, question)

    def _check_scorer(self, samples: list[Sample]) -> None:
        is_rewarded = self._uses_oracles or self._settings.objective.opd.task_weight
        if any(map(is_prepared, samples)) and self._scorer is default_compute_score and is_rewarded:
            raise OraRLError(
                "The data comes from `orarl data prepare`, and verl's own reward function cannot score it. "
                "Add +orarl=tasks, or with other presets +orarl=[tasks,NAME]."
            )

    def _find_text(self, sample: Sample) -> OracleText:
        writer = choose_writer(sample, self._scorer, self._in_think_block)
        return find_oracle_text(sample, self._settings.oracle, writer)

    def _build_oracle(self, sample: Sample, text: OracleText) -> Oracle:
        if self._in_think_block and text.text and END_THINK not in text.text and not self._warned_of_open_block:
            self._warned_of_open_block = True
            logger.warning(
                f"orarl: the chat template ends each prompt with {THINK}, but the oracle of [%s], from %s, has no "
                f"{END_THINK}. Such oracles teach the model to end its turn while it thinks; add the tag to them.",
                describe(sample),
                text.origin,
            )
        return build_oracle(describe(sample), text, self._tokenizer, self._turn_end, self._max_tokens)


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
    return rows is not None and any(any(rows[:_SAMPLES_CHECKED].get(column) or ()) for column in columns)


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
