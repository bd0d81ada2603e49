"""The trainer's side of the objective: it checks the teacher, reads the demonstrations and writes each `Order`."""

import os
from typing import Any

from omegaconf import DictConfig

from orarl.config import PREFIX, Objective
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.worker.instructions import Order
from orarl.integrations.verl_plugin.worker.teacher_model import read_teacher_config
from orarl.models.turns import find_turn_end
from orarl.teachers.compatibility import check_teacher, find_idle_teacher
from orarl.teachers.teacher_prompt import TeacherPrompts
from orarl.training.demonstration_stream import Encoder, Example, load_examples, take
from orarl.training.step import RowNote


class OrderWriter:
    def __init__(self, config: DictConfig, objective: Objective, student: Any) -> None:
        """Raises for a wrong teacher or file, without reading any weights. `student` is verl's model config."""
        self._config, self._objective = config, objective
        self.findings = find_idle_teacher(objective)
        self.teacher_prompts: TeacherPrompts | None = None
        self.teacher_config: Any = None  # transformers'
        self._examples: list[Example] = []
        self._batch_size = objective.offline.batch_size or config.data.train_batch_size
        self._seed = (config.data.seed or 0) % 2**32 if config.data.shuffle else None
        self._mixed: list[Example] = []  # those with a weight beyond the warm-up
        rollout = config.actor_rollout_ref.rollout
        self._max_tokens = rollout.prompt_length + rollout.response_length
        if objective.teacher_weights:
            teacher = read_teacher_config(str(objective.teacher.path), config.actor_rollout_ref.model)
            lengths = rollout.prompt_length, rollout.response_length
            checked = check_teacher(objective, student, teacher, config.data.apply_chat_template_kwargs, lengths)
            self.teacher_prompts, self.teacher_config, self.findings = checked.prompts, checked.config, checked.findings
        if objective.offline.path is not None:
            self._read_demonstrations(student)

    def for_step(self, step: int, notes: list[RowNote | None], updates: int) -> tuple[Order, dict[str, float]]:
        """The order, and metrics."""
        offline = self._objective.offline
        position = (offline.warmup_steps + step - 1) * self._batch_size
        examples = take(self._mixed, position, self._batch_size, self._seed) if self._mixed else []
        metrics = {"offline/position": float(position + len(examples))} if examples else {}
        return self._order(step, notes, [examples[n::updates] for n in range(updates)], offline.weight), metrics

    def for_warm_up(self, number: int) -> Order:
        offline = self._objective.offline
        examples = take(self._examples, number * self._batch_size, self._batch_size, self._seed)
        return self._order(0, [], [examples], offline.weight if offline.weight or offline.preferred_weight else 1.0)

    def _order(self, step: int, notes: list[RowNote | None], examples: list[list[Example]], weight: float) -> Order:
        folder = os.path.abspath(os.path.join(self._config.trainer.default_local_dir, "nonfinite"))
        return Order(step, self._objective, notes, examples, weight, folder)

    def _read_demonstrations(self, student: Any) -> None:
        offline, turn_end = self._objective.offline, find_turn_end(student.tokenizer, student.generation_config)
        encoder = Encoder(student.tokenizer, self._config.data.apply_chat_template_kwargs, turn_end, self._max_tokens)
        self._examples, silenced = load_examples(offline, encoder)
        if offline.warmup_steps and not self._examples:
            raise OraRLError(f"{PREFIX}.offline.warmup_steps has nothing to train on: every row's weight is 0.")
        self._mixed = [e for e in self._examples if e.weight or offline.weight or offline.preferred_weight]
        uses = [f"{offline.warmup_steps} warm-up step(s)"] * bool(offline.warmup_steps) + ["each step"] * bool(
            self._mixed
        )
        count = f"Demonstrations: {len(self._examples)} in {offline.path}" + f", beside {silenced} silenced" * bool(
            silenced
        )
        if uses:
            self.findings.append(("ok", f"{count}; {self._batch_size} at a time train in {' and in '.join(uses)}."))
        else:
            self.findings.append(
                ("warn", f"{count}; none trains, as no weight is above 0. See {PREFIX}.offline.weight.")
            )
