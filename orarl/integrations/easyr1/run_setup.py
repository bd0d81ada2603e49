"""Works out what an EasyR1 run needs before any weights load: its teacher, its oracles and its fast paths."""

import functools
import logging
import math
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from transformers import AutoConfig, GenerationConfig
from verl.models.monkey_patch import SUPPORTED_MODEL_TYPE
from verl.utils.tokenizer import get_processor, get_tokenizer

from orarl.config import PREFIX
from orarl.config.run_checks import why_old_pass_is_needed
from orarl.errors import OraRLError
from orarl.integrations.easyr1.config import Config
from orarl.integrations.easyr1.dataset import Dataset
from orarl.integrations.easyr1.rows import call_reward_manager
from orarl.integrations.easyr1.worker import SPEED_KEY, TEACHER_KEY
from orarl.models.passes.architectures import why_not_shared, why_random
from orarl.models.turns import read_generation_config
from orarl.oracles.finding import check_oracle_key
from orarl.rewards.easyr1_reward import EasyR1RewardFunction
from orarl.teachers.compatibility import log_findings
from orarl.teachers.scoring import TeacherSpec
from orarl.training.objective_check import check_objective
from orarl.training.prompt_builder import SAMPLES_CHECKED, PromptBuilder
from orarl.training.rows import Prompt

logger = logging.getLogger(__name__)


class Setup:
    def __init__(self, config: Config, tokenizer: Any, processor: Any, dataset: Dataset, reward_manager: Any) -> None:
        """Raise for a wrong teacher or file of demonstrations, and for oracles that the reward function rejects."""
        settings, data, model = config.settings, config.data, config.worker.actor.model
        student = _describe_model(model.model_path, model.trust_remote_code, tokenizer, processor)
        student.hf_config.update(model.override_config)
        teacher, teacher_prompts, self.demonstrations, findings = check_objective(
            settings.objective,
            student,
            functools.partial(_read_teacher, config.worker.actor),
            template_options={},
            lengths=(data.max_prompt_length, data.max_response_length),
            prompts_per_step=data.rollout_batch_size,
            seed=data.seed if data.shuffle else None,
            temperature=config.worker.rollout.temperature,
        )
        log_findings(findings)
        if teacher is not None:  # the workers read this from their copy of the config
            wanted = settings.objective.teacher
            temperature = wanted.temperature or config.worker.rollout.temperature
            spec = TeacherSpec(str(wanted.path), temperature, wanted.offload, teacher.tokens, teacher.translator)
            setattr(config.worker, TEACHER_KEY, spec)

        reward, options = config.worker.reward, config.worker.reward.reward_function_kwargs
        reward_function = EasyR1RewardFunction(reward.reward_function, reward.reward_function_name, options)
        reward_function.timeout = settings.time.reward_timeout
        self.max_penalty = float(options.get("overlong_penalty_factor", 0))  # as in EasyR1's DAPO example
        self.read_sample = functools.partial(dataset.read_sample, task=reward_function.task)
        self.call_reward = functools.partial(call_reward_manager, reward_manager, data, tokenizer.pad_token_id)
        self.model_config = student.hf_config
        self.builder = PromptBuilder(
            settings,
            student,
            reward_function,
            max_tokens=data.max_response_length,
            template_options={},
            uses_oracles=config.uses_oracles,
            teacher=teacher_prompts,
        )
        self._check_data(config, dataset)

        against = {"skip_old_pass": _against_skipping, "shared_prompt": _against_sharing}
        reasons = {path: next(filter(None, find(config, student.hf_config)), None) for path, find in against.items()}
        self.speed = settings.speed.only(*(path for path, reason in reasons.items() if reason is None))
        setattr(config.worker, SPEED_KEY, self.speed)
        states = (f"{path} is on" if why is None else f"{path} is off, because {why}" for path, why in reasons.items())
        self.fast_paths = f"Fast paths: {'; '.join(states)}."
        if config.uses_oracles and settings.sampling.adaptive:
            logger.warning(
                f"orarl: {PREFIX}.sampling.adaptive has no effect, because EasyR1 samples a step in one call. Every "
                "prompt gets worker.rollout.n=%d rollouts. If all prompts have oracles, 4 do about as well as 8.",
                config.worker.rollout.n,
            )

    def read_prompts(self, numbers: Iterable[int]) -> list[Prompt]:
        """Return the prompts at these positions of the data set, with their oracles scored."""
        return self.builder.build_scored([self.read_sample(int(number)) for number in numbers], self.call_reward)

    def _check_data(self, config: Config, dataset: Dataset) -> None:
        numbers = range(0, len(dataset), math.ceil(len(dataset) / SAMPLES_CHECKED))
        samples = [self.read_sample(number) for number in numbers]
        check_oracle_key(samples, config.settings.oracle)
        self.builder.choose_writers(dataset.dataset, len(dataset), self.read_sample)
        self.builder.check_for_teacher(samples)
        if (config.uses_oracles or config.settings.imitation.share) and not config.trainer.val_only:
            prompts = self.builder.build_scored(samples, self.call_reward, to_imitate=True)
            self.builder.check_oracles(prompts, "a sample of")


def _describe_model(path: str, runs_code: bool, tokenizer: Any, processor: Any) -> Any:
    """Return the model's tokenizer and configs in the shape that verl gives them, which the shared checks read."""
    config = AutoConfig.from_pretrained(path, trust_remote_code=runs_code)
    generation = read_generation_config(path) or GenerationConfig.from_model_config(config)
    return SimpleNamespace(tokenizer=tokenizer, processor=processor, hf_config=config, generation_config=generation)


def _read_teacher(actor: Any, path: str) -> Any:
    runs_code = actor.model.trust_remote_code
    try:
        readers = (read(path, trust_remote_code=runs_code) for read in (get_tokenizer, get_processor))
        teacher = _describe_model(path, runs_code, *readers)
    except Exception as error:  # transformers and the hub each raise their own kinds
        raise OraRLError(f"Cannot read a model and its tokenizer from {PREFIX}.teacher.path={path}: {error}") from error
    kind = teacher.hf_config.model_type
    if actor.padding_free and kind not in SUPPORTED_MODEL_TYPE:
        raise OraRLError(f"EasyR1 cannot pack rows for the teacher, a {kind}. Set worker.actor.padding_free=false.")
    return teacher


def _against_skipping(config: Config, model: Any) -> Iterator[str | None]:
    if not config.settings.speed.skip_old_pass:
        yield f"{PREFIX}.speed.skip_old_pass=false"
    actor = config.worker.actor
    yield from why_old_pass_is_needed(
        actor.ppo_epochs, config.data.rollout_batch_size, actor.global_batch_size, config.has_kl_in_reward
    )
    yield why_random(model)


def _against_sharing(config: Config, model: Any) -> Iterator[str | None]:
    actor = config.worker.actor
    if not config.settings.speed.shared_prompt:
        yield f"{PREFIX}.speed.shared_prompt=false"
    if actor.ulysses_size > 1:
        yield "it is not proven exact under sequence parallelism"
    if actor.loss_avg_mode == "seq":
        yield "with loss_avg_mode=seq, EasyR1's gradient depends on which rows share a micro-batch"
    if actor.fsdp.enable_cpu_offload:
        yield "worker.actor.fsdp.enable_cpu_offload allows one micro-batch in an update"
    if model.model_type not in SUPPORTED_MODEL_TYPE:
        yield f"it is not proven exact for {model.model_type} models under EasyR1"
    yield why_not_shared(model)
