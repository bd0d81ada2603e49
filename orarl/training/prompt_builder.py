"""Gives each training sample its oracle, written for the reward function of this run, and its teacher's prompt."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orarl.config import PREFIX, Settings
from orarl.errors import OraRLError
from orarl.models.response_form import PromptForms
from orarl.models.turns import find_turn_end, options_of_model
from orarl.oracles.bare import NEEDS_A_DIALOGUE
from orarl.oracles.dialogue_turns import DialogueEncoder
from orarl.oracles.finding import OracleText, find_dialogue
from orarl.oracles.oracle import Fault, Oracle, RewardCall, build_oracle, refuse_mostly_bad, score_oracles
from orarl.oracles.successes import identify_prompt
from orarl.oracles.texts import OracleTexts
from orarl.oracles.trials import PROBES, Probe, measure_wrong_score, refuse_unstated_range
from orarl.oracles.writers import first_of_each_source
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.sample import Sample, as_text, describe, lookup, question_text, read_messages
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.training.allotment import Allotted
from orarl.training.oracle_memory import OracleMemory
from orarl.training.rows import NO_RANGE, Prompt

logger = logging.getLogger(__name__)

SAMPLES_CHECKED = 64  # this many samples are checked before any weights load
_NEEDS_A_LOOP = (
    "is a dialogue, but the sample is answered in a single turn. Under verl, name an agent loop in its column "
    "agent_name, or set actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent"
)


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
        self._reward_function, self.served = reward_function, teacher.served if teacher else None
        self._writes_oracles = uses_oracles or bool(settings.imitation.share)
        self._needs_text = self._writes_oracles or (teacher is not None and teacher.template is not None)
        self._tokenizer, self._max_tokens = model.tokenizer, max_tokens
        template_options = options_of_model(model, template_options)
        self._turn_end = find_turn_end(model.tokenizer, model.generation_config, template_options)
        forms = PromptForms(model.tokenizer, template_options, self._turn_end)
        self.texts = OracleTexts(settings.oracle, reward_function, settings.method.reward_range, forms)
        self._dialogues = DialogueEncoder(model.tokenizer, template_options, self._turn_end, forms.usual, max_tokens)
        self._wrong_scores: dict[str, float] = {}  # by data source
        self.checked: dict[str, Prompt] = {}  # the prompts whose oracles were judged at launch, by their sample's name
        self._tasks_lacking_key: set[str] = set()
        self.memory = OracleMemory(settings, model.tokenizer, self._turn_end.stop_ids, max_tokens)

    def build(self, sample: Sample, to_imitate: bool = False) -> Prompt:
        """A run of SFT and then another estimator has oracles only `to_imitate`."""
        task = str(sample.get("data_source"))
        text = self._find_text(sample) if self._needs_text else OracleText("", "none is needed")
        uses_oracles = self._uses_oracles and self.memory.distillation_rate is None
        if uses_oracles or to_imitate:
            oracle = self._build_oracle(sample, text)
            if task in self._wrong_scores:
                oracle = replace(oracle, wrong_score=self._wrong_scores[task])
        else:
            oracle = Oracle(describe(sample), text, [], fault=Fault.MISSING)
        teacher_prompt = None
        if self._teacher is not None:  # It is shown a solution as the data has it.
            shown = self.texts.find_as_stored(sample) if self._needs_text else text
            teacher_prompt = self._teacher.build(sample, shown, is_one_turn=not self.find_loop(sample))
        question, loop, media = question_text(sample), self.find_loop(sample), _name_media(sample)
        prompt = Prompt(oracle, self._find_range(sample), task, teacher_prompt, question, loop=loop, media=media)
        if not uses_oracles:
            return prompt
        if self._settings.oracle.own_successes or self._settings.sampling.adaptive:
            prompt = replace(prompt, key=identify_prompt(sample, text.text), sample=sample)
        return self.memory.choose_oracle(prompt)

    def allot(self, samples: Sequence[Sample], budget: int) -> Allotted:
        """Return a step's prompts, with any that come back, and their rollouts. `budget` is the host's `rollout.n`."""
        prompts, visits = list(map(self.build, samples)), self.memory.visits
        if self.memory.distillation_rate is not None:  # The teacher judges each token, so a group is of no use.
            return Allotted(prompts, [1] * len(prompts))
        if not (self._uses_oracles and self._settings.sampling.adaptive):
            return Allotted(prompts, [budget] * len(prompts))
        return visits.allot(prompts, list(map(self.build, visits.returning)), self._settings.sampling, budget)

    def put_before_oracle(self, prompt: Prompt, response: Sequence[int]) -> Prompt:
        """Return the prompt with as much of the response before its oracle as the limit allows, if any fits."""
        oracle = prompt.oracle
        room = max(self._max_tokens - len(oracle.token_ids) - 2, 0)
        start = self._tokenizer.decode(response[:room], skip_special_tokens=True)
        text = OracleText(f"{start}\n{oracle.source.text}" if start.strip() else "", "a response and the oracle")
        return replace(
            prompt, oracle=build_oracle(oracle.sample, text, self._tokenizer, self._turn_end, self._max_tokens)
        )

    def find_loop(self, sample: Sample) -> str:
        """Return the name of the agent loop that answers the sample, or empty text for a single turn."""
        return ""

    def build_scored(self, samples: Sequence[Sample], call: RewardCall, to_imitate: bool = False) -> list[Prompt]:
        """Return the samples' prompts, each with the verdict on its oracle."""
        prompts = [self.build(sample, to_imitate) for sample in samples]
        if self._reward_function.needs_reward_model:
            return prompts
        lowest_scores = [prompt.reward_range[0] for prompt in prompts]
        oracles = score_oracles(samples, [prompt.oracle for prompt in prompts], lowest_scores, call)
        return [replace(prompt, oracle=oracle) for prompt, oracle in zip(prompts, oracles, strict=True)]

    def choose_writers(self, table: Any, size: int, read_sample: Callable[[int], Sample]) -> None:
        """Choose each data source's writer on its first samples in the files, so that no shuffle can change it.

        Then learn what its scores mean. This also raises for a data source that has no teacher.
        """
        probes: dict[str, list[Probe]] = defaultdict(list)
        others: list[Sample] = []  # Their oracles are missing, or are dialogues, which only a step can score.
        for sample in map(read_sample, first_of_each_source(table, size) if self._needs_text or self.served else ()):
            task = str(sample.get("data_source"))
            text = self._find_text(sample) if self._needs_text else None
            if self._writes_oracles and text and text.text and not text.dialogue and len(probes[task]) < PROBES:
                probes[task].append(Probe(sample, text, self.texts.trials.score(sample, [text])[0].rank))
            elif self._writes_oracles and text and (text.dialogue or not text.text):
                others.append(sample)
            if self._teacher is not None:
                self._teacher.is_served(task)
        for task, found in probes.items():
            reward_range = self._find_range(found[0].sample)
            if self._uses_oracles and not self._settings.has_reward_range:
                refuse_unstated_range(found, reward_range)
            self._wrong_scores[task] = measure_wrong_score(self.texts.trials, found, reward_range)
            for probe in found:
                prompt = self.build(probe.sample, to_imitate=True)
                if math.isfinite(probe.score):
                    prompt = replace(prompt, oracle=prompt.oracle.scored(probe.score, reward_range[0]))
                self.checked[prompt.oracle.sample] = prompt
        for sample in others:
            self.checked[describe(sample)] = self.build(sample, to_imitate=True)

    def check_oracles(self, prompts: Sequence[Prompt], which: str) -> None:
        """Raise if most of these scored oracles are unusable. `which` says which they are."""
        refuse_mostly_bad([prompt.oracle for prompt in prompts], which)
        self.checked |= {prompt.oracle.sample: prompt for prompt in prompts}

    def check_for_teacher(self, samples: Sequence[Sample]) -> None:
        """Raise if the teacher cannot read a sample, or if most samples lack the annotation for its template."""
        if self._teacher is None:
            return
        lacking = [prompt.oracle for prompt in map(self.build, samples) if not prompt.shows_annotation]
        if self._teacher.template is not None and 2 * len(lacking) > len(samples):
            raise OraRLError(
                f"{len(lacking)} of the first {len(samples)} samples have no annotation for teacher.template. "
                f"For example, {lacking[0]}. Put it in extra_info.oracle, or set ++{PREFIX}.oracle.key."
            )

    def _find_range(self, sample: Sample) -> tuple[float, float]:
        configured, function = self._settings.method.reward_range, self._reward_function
        if self._settings.has_reward_range:
            return configured
        return NO_RANGE if function.needs_reward_model else function.known_range(sample) or configured

    def _find_text(self, sample: Sample) -> OracleText:
        if self._writes_oracles and self.find_loop(sample):
            return find_dialogue(sample, self._settings.oracle)
        return self.texts.find(sample) if self._writes_oracles else self.texts.find_as_stored(sample)

    def _build_oracle(self, sample: Sample, text: OracleText) -> Oracle:
        key, name, task = self._settings.oracle.key, describe(sample), str(sample.get("data_source"))
        if self.find_loop(sample):
            if text.is_bare or not text.dialogue:
                return Oracle(name, text, []).withheld(NEEDS_A_DIALOGUE)
            return self._dialogues.build(name, text)
        if text.dialogue:
            return Oracle(name, text, [], fault=Fault.MISSING, reason=_NEEDS_A_LOOP)
        if text.is_bare:
            if reason := self.texts.why_withheld(sample):
                return Oracle(name, text, []).withheld(reason)
            if key is not None and not as_text(lookup(sample, key)) and task not in self._tasks_lacking_key:
                self._tasks_lacking_key.add(task)
                logger.warning(
                    f"orarl: [%s] has nothing in the column %s, so its oracle is the bare answer. So is that of any "
                    f"other such sample of %s. To train those without an oracle, set ++{PREFIX}.oracle.bare=never.",
                    name,
                    key,
                    task,
                )
        return build_oracle(name, text, self._tokenizer, self._turn_end, self._max_tokens)


def _name_media(sample: Sample) -> str:
    contents = (message.get("content") for message in read_messages(sample))
    kinds = {part.get("type") for content in contents if isinstance(content, list) for part in content}
    return " and ".join(kind for kind in ("image", "video", "audio") if kind in kinds)
