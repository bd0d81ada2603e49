"""What a run knows before any weights load: its teacher, its fast path, and how each sample gets its oracle."""

import functools
import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

from verl.models.monkey_patch import SUPPORTED_MODEL_TYPE

from orarl.config import PREFIX
from orarl.errors import OraRLError
from orarl.integrations.easyr1.config import Config
from orarl.integrations.easyr1.dataset import Dataset
from orarl.integrations.easyr1.oracle_rows import call_reward_manager
from orarl.integrations.easyr1.teacher import TeacherOrder, describe_model, describe_teacher
from orarl.integrations.easyr1.worker import TEACHER_KEY
from orarl.models.passes.architectures import why_random
from orarl.oracles.finding import check_oracle_key
from orarl.oracles.oracle import refuse_mostly_bad
from orarl.rewards.easyr1_reward import EasyR1RewardFunction
from orarl.teachers.compatibility import CheckedTeacher, check_teacher, find_idle_teacher, log_findings
from orarl.training.demonstration_stream import DemonstrationStream, Encoder
from orarl.training.prompt_builder import SAMPLES_CHECKED, PromptBuilder
from orarl.training.rows import Prompt

logger = logging.getLogger(__name__)


class Setup:
    def __init__(self, config: Config, tokenizer: Any, processor: Any, dataset: Dataset, reward_manager: Any) -> None:
        """Raises for a wrong teacher, and for oracles that the reward function does not accept."""
        self._config = config
        self._call = functools.partial(call_reward_manager, reward_manager, config.data, tokenizer.pad_token_id)
        model, reward = config.worker.actor.model, config.worker.reward
        student = describe_model(model.model_path, model.trust_remote_code, tokenizer, processor)
        student.hf_config.update(model.override_config)
        self.teacher = self._check_teacher(student)
        data = config.data
        encoder = Encoder(student, {}, data.max_prompt_length + data.max_response_length)
        offline, seed = config.settings.objective.offline, data.seed if data.shuffle else None
        self.demonstrations = DemonstrationStream(offline, encoder, data.rollout_batch_size, seed)
        log_findings(self.demonstrations.describe())

        function = EasyR1RewardFunction(
            reward.reward_function, reward.reward_function_name, reward.reward_function_kwargs
        )
        self._read_sample = functools.partial(dataset.read_sample, task=function.task)
        self.max_penalty = float(
            reward.reward_function_kwargs.get("overlong_penalty_factor", 0)
        )  # as in its DAPO example
        self._builder = PromptBuilder(
            config.settings,
            student,
            function,
            max_tokens=config.data.max_response_length,
            template_options={},
            uses_oracles=config.uses_oracles,
            teacher=self.teacher.prompts if self.teacher else None,
        )
        self._builder.choose_writers(dataset.data_sources, self._read_sample)
        self._check_samples(range(0, len(dataset), math.ceil(len(dataset) / SAMPLES_CHECKED)))

        reason = next(filter(None, self._against_skipping(student.hf_config)), None)
        self.skips_old_pass = reason is None
        logger.info(
            "orarl: each of a step's %d prompts gets %d rollout(s)%s, and %d of them train. skip_old_pass is %s.",
            *(config.data.rollout_batch_size, config.worker.rollout.n, " and an oracle" * config.uses_oracles),
            *(config.kept_per_prompt, "on" if reason is None else f"off, because {reason}"),
        )

    def read_prompts(self, numbers: Iterable[int]) -> tuple[list[Prompt], list[float | None]]:
        """Of these rows of the data set, with their oracles' scores."""
        prompts = self._builder.build_scored([self._read_sample(int(number)) for number in numbers], self._call)
        return prompts, [prompt.oracle.score for prompt in prompts]

    def _check_teacher(self, student: Any) -> CheckedTeacher | None:
        """Also tells the workers, through the config."""
        config, objective = self._config, self._config.settings.objective
        log_findings(find_idle_teacher(objective))
        if not objective.teacher_weights:
            return None
        path, lengths = str(objective.teacher.path), (config.data.max_prompt_length, config.data.max_response_length)
        teacher = describe_teacher(path, config.worker.actor.model.trust_remote_code)
        if config.worker.actor.padding_free and (kind := teacher.hf_config.model_type) not in SUPPORTED_MODEL_TYPE:
            raise OraRLError(f"EasyR1 cannot pack rows for the teacher, a {kind}. Set worker.actor.padding_free=false.")
        checked = check_teacher(objective, student, teacher, {}, lengths)
        log_findings(checked.findings)
        temperature = objective.teacher.temperature or config.worker.rollout.temperature
        setattr(
            config.worker,
            TEACHER_KEY,
            TeacherOrder(path, temperature, objective.teacher.offload, checked.tokens),
        )
        return checked

    def _check_samples(self, numbers: range) -> None:
        samples = [self._read_sample(number) for number in numbers]
        check_oracle_key(samples, self._config.settings.oracle)
        self._builder.check_for_teacher(samples)
        if self._config.uses_oracles and not self._config.trainer.val_only:
            prompts = self._builder.build_scored(samples, self._call)
            refuse_mostly_bad([prompt.oracle for prompt in prompts], "a sample of")

    def _against_skipping(self, model: Any) -> Iterator[str | None]:
        config, actor = self._config, self._config.worker.actor
        if not config.settings.speed.skip_old_pass:
            yield f"{PREFIX}.speed.skip_old_pass=false"
        if actor.ppo_epochs > 1 or actor.global_batch_size < config.data.rollout_batch_size:
            yield "a batch gets several updates (ppo_epochs, global_batch_size)"
        if config.has_kl_in_reward:
            yield "the KL penalty in the reward needs the log-probs before rows are chosen"
        yield why_random(model)
