"""One rank's part of an `Order`: the teacher's pass, and then the terms of each update."""

import time
from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDict

from orarl.config import PREFIX
from orarl.integrations.verl_plugin.worker.drift import Drift, spread
from orarl.integrations.verl_plugin.worker.instructions import Order
from orarl.integrations.verl_plugin.worker.own_log_probs import OwnLogProbs
from orarl.integrations.verl_plugin.worker.teacher import Scores, Teacher
from orarl.integrations.verl_plugin.worker.terms import OfflineTerms, RolloutTerms
from orarl.integrations.verl_plugin.worker.token_rows import make_batch
from orarl.integrations.verl_plugin.worker.update_loss import UpdateLoss
from orarl.losses.head import Head
from orarl.models.passes.packing import TokenRow
from orarl.training.step import RowNote


class WorkerStep:
    def __init__(self, order: Order, rows: list[TokenRow], engine: Any, teacher: Teacher | None) -> None:
        """`rows` are this rank's share of those that the order describes."""
        self.order, self._rows, self._engine = order, rows, engine
        self.metrics: dict[str, float] = defaultdict(float)
        rank, ranks = engine.get_data_parallel_rank(), engine.get_data_parallel_size()
        self._first = rank * len(rows)
        self._notes = order.notes[self._first : self._first + len(rows)]
        self._examples = [examples[rank::ranks] for examples in order.examples]
        self._example_rows = [
            [TokenRow(torch.tensor(e.prompt).long(), torch.tensor(e.response).long()) for e in examples]
            for examples in self._examples
        ]
        self._head: Head | None = None
        self._scores: dict[TokenRow, Scores] = {}
        if teacher is not None:
            self._ask(teacher)

    def _ask(self, teacher: Teacher) -> None:
        """For every row that some term needs."""
        objective, start = self.order.objective, time.perf_counter()
        anchors = bool(objective.anchor.weight and self._rows)
        asked = {
            row: row if note.teacher_prompt is None else TokenRow(torch.tensor(note.teacher_prompt), row.response)
            for row, note in zip(self._rows, self._notes, strict=True)
            if note is not None and (anchors or (objective.opd.weight and not note.is_oracle))
        }
        head = teacher.gather_head()
        if self._rows and (anchors or objective.opd.weight):
            scores = teacher.score(list(asked.values()), head, anchors, spare=self._rows[:1])
            self._scores |= zip(asked, scores, strict=True)
        if objective.offline.preferred_weight:  # apart, so that no rank skips a vision tower that another calls
            examples = [row for rows in self._example_rows for row in rows]
            self._scores |= zip(examples, teacher.score(examples, head, keep_hidden=False, spare=()), strict=True)
        self._head = head if anchors else None
        self.metrics["teacher/seconds"] = time.perf_counter() - start

    def rollout_terms(self, data: TensorDict, policy: UpdateLoss, actor: Any, uses_ratio: bool) -> RolloutTerms:
        shared = (
            data,
            self._notes,
            [self._scores.get(row) for row in self._rows],
            self._engine.get_data_parallel_group(),
        )
        objective, skipped = self.order.objective, self.order.skipped_pass
        own = None if skipped is None else OwnLogProbs(skipped, data)
        return RolloutTerms(
            *shared, objective=objective, policy=policy, actor=actor, head=self._head, uses_ratio=uses_ratio, own=own
        )

    def offline_terms(self, update: int) -> OfflineTerms | None:
        """None where the update has no demonstration on any rank. A later PPO epoch repeats those of the first."""
        update %= len(self._examples)
        if not self.order.examples[update]:
            return None
        examples, rows = self._examples[update], self._example_rows[update]
        return OfflineTerms(
            make_batch(rows, self._engine, trains=True),
            [RowNote(example.where) for example in examples],
            [self._scores.get(row) for row in rows],
            self._engine.get_data_parallel_group(),
            weights=[self.order.example_weight if example.weight is None else example.weight for example in examples],
            preferred_weight=self.order.objective.offline.preferred_weight,
            tokens=sum(len(example.response) for example in self.order.examples[update]),
        )

    def begin_drift(self, temperature: float) -> Drift | None:
        guards = self.order.objective.guards
        if not guards.kl_every or self.order.step % guards.kl_every:
            return None
        # By name, so that the sample does not depend on how the rows were dealt to the ranks.
        notes = enumerate(self.order.notes)
        sampled = sorted((note.name, place) for place, note in notes if note is not None and not note.is_oracle)
        if not sampled:  # `advantages=sft` trains none
            sampled = sorted((note.name, place) for place, note in enumerate(self.order.notes) if note is not None)
        places = [sampled[number][1] - self._first for number in spread(len(sampled), guards.kl_rows)]
        rows = [self._rows[place] for place in places if 0 <= place < len(self._rows)]
        return Drift(self._engine, rows, temperature, spare=self._rows[:1])

    def end_drift(self, drift: Drift) -> None:
        kl = self.metrics["guards/exact_kl"] = drift.measure()
        limit = self.order.objective.guards.kl_limit
        if limit is not None and not kl <= limit:
            raise RuntimeError(
                f"Step {self.order.step} moved the actor by KL(before ‖ after) = {kl:.4g}, over "
                f"{PREFIX}.guards.kl_limit={limit}. It is in no checkpoint. Lower the learning rate, or raise this."
            )
