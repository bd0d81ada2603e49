"""Checks verl's training data and its first media, and gives its samples to the shared `PromptBuilder`.

The media are checked at the start because verl's V1 trainer only logs a prompt that fails.
"""

import asyncio
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig
from verl.trainer.ppo.utils import create_rl_sampler
from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

from orarl.config import Settings
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.rollout.requests import NO_VIDEO_UNDER_SGLANG
from orarl.integrations.verl_plugin.startup.overrides import has_own_reward
from orarl.integrations.verl_plugin.startup.reward_manager import ManagedRewardFunction
from orarl.integrations.verl_plugin.switch import SINGLE_TURN_LOOP, uses_oracles
from orarl.oracles.finding import check_oracle_key
from orarl.samples.host_layouts import find_media
from orarl.samples.media import REMOTE
from orarl.samples.sample import Sample, describe, is_prepared
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.training.prompt_builder import SAMPLES_CHECKED, PromptBuilder
from orarl.training.rows import Prompt

_CHECK_ALL = "`orarl data check` lists all such samples."


def _check_media(samples: Sequence[Sample], dataset: Any, model: Any, config: DictConfig) -> None:
    """Raise if a file is missing. Also read the first image and the first video in the way that the run will."""
    firsts: dict[str, Sample] = {}
    for sample in samples:
        contents = (message["content"] for message in sample["raw_prompt"] if isinstance(message["content"], list))
        parts = [part for content in contents for part in content if part.get("type") in ("image", "video")]
        for part in parts:
            firsts.setdefault(part["type"], sample)
        if config.data.custom_cls.path:
            continue  # a custom data set may find its files in its own way
        for media in find_media([part for part in parts if isinstance(part.get(part["type"]), str)]):
            if media.is_missing and not media.path.startswith(REMOTE):
                raise OraRLError(f"[{describe(sample)}] needs {media}, which is not on this node. {_CHECK_ALL}")
    if "video" in firsts and config.actor_rollout_ref.rollout.name == "sglang":
        raise OraRLError(f"[{describe(firsts['video'])}] has a video. {NO_VIDEO_UNDER_SGLANG}")
    if hasattr(dataset, "process_multi_modal_info"):
        for sample in firsts.values():
            _check_prompt(sample, dataset, model, config)


def _require_processor(model: Any) -> None:
    if model.processor is None:
        raise OraRLError(
            f"The data has images or videos, but verl has no processor for {model.path}. It supports those of Qwen-VL, "
            "GLM-4V, Mllama and Gemma 4, and they need torchvision: in orarl's folder, run pip install '.[media]'."
        )


def _check_prompt(sample: Sample, dataset: Any, model: Any, config: DictConfig) -> None:
    _require_processor(model)
    data = config.data
    messages = list(sample["raw_prompt"])
    builder = create_continuous_token_builder(
        model.tokenizer,
        hf_model_type=model.hf_config.model_type,
        chat_template_kwargs=data.get("apply_chat_template_kwargs"),
        mm_processor_kwargs=data.get("mm_processor_kwargs"),
        processor=model.processor,
    )
    try:
        patch_size = getattr(model.processor.image_processor, "patch_size", 14)
        images, videos, audios = asyncio.run(dataset.process_multi_modal_info(messages, patch_size, data))
        length = len(builder.build_initial_tokens(messages, images=images, videos=videos, audios=audios))
    except Exception as error:  # decoders raise many kinds, and qwen-vl-utils hides the first behind its fallback's
        raise OraRLError(
            f"verl cannot read the media of [{describe(sample)}]: {error.__context__ or error!r}. {_CHECK_ALL} "
            "If it finds none, install torchcodec with FFmpeg, or decord: qwen-vl-utils reads videos with them."
        ) from error
    limit = config.actor_rollout_ref.rollout.prompt_length
    if length > limit:
        raise OraRLError(
            f"With its media, [{describe(sample)}] takes {length} tokens, over data.max_prompt_length={limit}. Raise "
            "that, or prepare the data with a lower --max-frames, --frame-pixels or --image-pixels."
        )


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
        if getattr(dataset, "processor", True) is None and table is not None:
            first = table[:SAMPLES_CHECKED]
            if any(any(first.get(getattr(dataset, key, None)) or ()) for key in ("image_key", "video_key")):
                _require_processor(self._model)
        samples = [read_sample(dataset, number) for number in range(min(len(dataset), SAMPLES_CHECKED))]
        # The schema counts too, because a sample whose extra_info is null lacks that column's fields.
        check_oracle_key([samples[0], getattr(table, "features", {})], self._settings.oracle)
        self._check_reward_function(samples)
        _check_media(samples, dataset, self._model, self._config)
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
