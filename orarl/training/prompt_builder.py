"""Gives each training sample its oracle, written for the reward function of this run, and its teacher's prompt."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from orarl.config import PREFIX, Settings
from orarl.data.samples import Sample, describe, message_text
from orarl.errors import OraRLError
from orarl.models.turns import find_turn_end, starts_in_think_block
from orarl.oracles.finding import OracleText, find_oracle_text
from orarl.oracles.oracle import Fault, Oracle, build_oracle
from orarl.oracles.writers import choose_writer, known_range
from orarl.rewards.reward_function import Scorer
from orarl.tasks.formats import END_THINK, THINK
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.training.screening import Prompt

logger = logging.getLogger(__name__)

SAMPLES_CHECKED = 64  # before any weights load


class PromptBuilder:
    def __init__(
        self,
        settings: Settings,
        model: Any,
        scorer: Scorer,
        *,
        max_tokens: int,
        template_options: Mapping[str, Any],
        uses_oracles: bool,
        teacher: TeacherPrompts | None,
    ) -> None:
        """`model` has the student's `tokenizer` and `generation_config`, and `max_tokens` limits its response."""
        self._settings, self._teacher, self._uses_oracles, self._scorer = settings, teacher, uses_oracles, scorer
        self._needs_text = uses_oracles or (teacher is not None and teacher.template is not None)
        self._tokenizer, self._max_tokens = model.tokenizer, max_tokens
        self._turn_end = find_turn_end(model.tokenizer, model.generation_config)
        self._in_think_block = starts_in_think_block(model.tokenizer, template_options)
        self._warned_of_open_block = False

    def build(self, sample: Sample) -> Prompt:
        text = OracleText("", "none is needed")
        if self._needs_text:
            writer = choose_writer(sample, self._scorer, self._in_think_block)
            text = find_oracle_text(sample, self._settings.oracle, writer)
        oracle = (
            self._build_oracle(sample, text)
            if self._uses_oracles
            else Oracle(describe(sample), text, [], fault=Fault.MISSING)
        )
        known = None if self._settings.has_reward_range else known_range(sample, self._scorer)
        teacher_prompt = None if self._teacher is None else self._teacher.build(sample, text)
        task, question = str(sample.get("data_source")), "\n".join(map(message_text, sample["raw_prompt"]))
        return Prompt(oracle, known or self._settings.method.reward_range, task, teacher_prompt, question)

    def check_for_teacher(self, samples: Sequence[Sample]) -> None:
        """Raises for a sample that it cannot read, and if most lack the annotation that its template shows."""
        if self._teacher is None:
            return
        lacking = [prompt.oracle for prompt in map(self.build, samples) if prompt.teacher_prompt is None]
        if self._teacher.template is not None and 2 * len(lacking) > len(samples):
            raise OraRLError(
                f"{len(lacking)} of the first {len(samples)} samples have no annotation for teacher.template. "
                f"For example, {lacking[0]}. Put it in extra_info.oracle, or set {PREFIX}.oracle.key."
            )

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
