"""Gives each training sample its oracle, written for the reward function of this run, and its teacher's prompt."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orarl.config import PREFIX, Settings
from orarl.data.samples import Sample, describe, message_text
from orarl.errors import OraRLError
from orarl.models.turns import find_turn_end, starts_in_think_block
from orarl.oracles.bare import why_withheld
from orarl.oracles.finding import OracleText, find_oracle_text, lacks_key
from orarl.oracles.oracle import Fault, Oracle, RewardCall, build_oracle, score_oracles
from orarl.oracles.solutions import Solutions
from orarl.oracles.successes import identify_prompt
from orarl.oracles.writers import Writers, first_of_each_source
from orarl.rewards.reward_function import RewardFunction
from orarl.tasks.formats import END_THINK, THINK
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.training.oracle_memory import OracleMemory
from orarl.training.rows import Prompt

logger = logging.getLogger(__name__)

SAMPLES_CHECKED = 64  # this many samples are checked before any weights load


class PromptBuilder:
    def __init__(
        self,
        settings: Settings,
        model: Any,
        reward_function: RewardFunction,
        *,
        max_tokens: int,
        template_options: Mapping[str, Any],
        uses_oracles: bool,
        teacher: TeacherPrompts | None,
    ) -> None:
        """`model` has the student's `tokenizer` and `generation_config`, and `max_tokens` limits its response."""
        self._settings, self._teacher, self._uses_oracles = settings, teacher, uses_oracles
        self._reward_function = reward_function
        self._needs_text = uses_oracles or (teacher is not None and teacher.template is not None)
        self._tokenizer, self._max_tokens = model.tokenizer, max_tokens
        self._turn_end = find_turn_end(model.tokenizer, model.generation_config)
        self._in_think_block = starts_in_think_block(model.tokenizer, template_options)
        self._warned_of_open_block = False
        self._tasks_lacking_key: set[str] = set()
        self.writers = Writers(reward_function, settings.method.reward_range[0], self._in_think_block)
        self._solutions = Solutions(reward_function, settings.method.reward_range[0], self._in_think_block)
        self.memory = OracleMemory(settings.oracle, model.tokenizer, self._turn_end.stop_ids, max_tokens)

    def build(self, sample: Sample) -> Prompt:
        text = OracleText("", "none is needed")
        if self._needs_text:
            text = self._find_text(sample)
        if self._uses_oracles:
            oracle = self._build_oracle(sample, text)
        else:
            oracle = Oracle(describe(sample), text, [], fault=Fault.MISSING)
        known = None if self._settings.has_reward_range else self._reward_function.known_range(sample)
        teacher_prompt = None
        if self._teacher is not None:  # It is shown a solution as the data has it.
            shown = find_oracle_text(sample, self._settings.oracle, self.writers.write) if self._needs_text else text
            teacher_prompt = self._teacher.build(sample, shown)
        task, question = str(sample.get("data_source")), "\n".join(map(message_text, sample["raw_prompt"]))
        prompt = Prompt(oracle, known or self._settings.method.reward_range, task, teacher_prompt, question)
        if not self._uses_oracles:
            return prompt
        if self._settings.oracle.own_successes:
            prompt = replace(prompt, key=identify_prompt(sample, text.text))
        return self.memory.choose_oracle(prompt)

    def build_scored(self, samples: Sequence[Sample], call: RewardCall) -> list[Prompt]:
        """Return the samples' prompts, each with the verdict on its oracle."""
        prompts = [self.build(sample) for sample in samples]
        lowest_scores = [prompt.reward_range[0] for prompt in prompts]
        oracles = score_oracles(samples, [prompt.oracle for prompt in prompts], lowest_scores, call)
        for oracle in oracles:
            if oracle.score is not None and not math.isfinite(oracle.score):
                raise OraRLError(f"The oracle of [{oracle.sample}] scores {oracle.score}. A score must be finite.")
        return [replace(prompt, oracle=oracle) for prompt, oracle in zip(prompts, oracles, strict=True)]

    def choose_writers(self, table: Any, size: int, read_sample: Callable[[int], Sample]) -> None:
        """Choose each data source's writer on its first samples in the files, so that no shuffle can change it."""
        if self._needs_text:
            for number in first_of_each_source(table, size):
                self._find_text(read_sample(number))

    def check_for_teacher(self, samples: Sequence[Sample]) -> None:
        """Raise if the teacher cannot read a sample, or if most samples lack the annotation for its template."""
        if self._teacher is None:
            return
        lacking = [prompt.oracle for prompt in map(self.build, samples) if prompt.teacher_prompt is None]
        if self._teacher.template is not None and 2 * len(lacking) > len(samples):
            raise OraRLError(
                f"{len(lacking)} of the first {len(samples)} samples have no annotation for teacher.template. "
                f"For example, {lacking[0]}. Put it in extra_info.oracle, or set {PREFIX}.oracle.key."
            )

    def _find_text(self, sample: Sample) -> OracleText:
        complete = self._solutions.complete if self._uses_oracles else None
        return find_oracle_text(sample, self._settings.oracle, self.writers.write, complete)

    def _build_oracle(self, sample: Sample, text: OracleText) -> Oracle:
        settings, task = self._settings.oracle, str(sample.get("data_source"))
        if text.is_bare:
            reason = why_withheld(settings, self._in_think_block, self.writers.is_maths(sample))
            if reason:
                return Oracle(describe(sample), text, []).withheld(reason)
            if lacks_key(sample, settings) and task not in self._tasks_lacking_key:
                self._tasks_lacking_key.add(task)
                logger.warning(
                    f"orarl: [%s] has nothing in the column %s, so its oracle is the bare answer. So is that of any "
                    f"other such sample of %s. To train those without an oracle, set ++{PREFIX}.oracle.bare=never.",
                    describe(sample),
                    settings.key,
                    task,
                )
        if self._in_think_block and text.text and END_THINK not in text.text and not self._warned_of_open_block:
            self._warned_of_open_block = True
            logger.warning(
                f"orarl: the chat template ends each prompt with {THINK}, but the oracle of [%s], from %s, has no "
                f"{END_THINK}. Such oracles teach the model to end its turn while it thinks; add the tag to them.",
                describe(sample),
                text.origin,
            )
        return build_oracle(describe(sample), text, self._tokenizer, self._turn_end, self._max_tokens)
