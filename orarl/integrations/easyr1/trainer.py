"""OraRL and OPD in EasyR1's own `fit`. The methods stand in the order in which a step calls them.

The batch that `fit` hands from stage to stage stays the step's rollouts, so that its metrics are GRPO's. Its calls to
the workers come here, and go on with the rows that train.
"""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor
from verl.protocol import DataProto
from verl.trainer import ray_trainer
from verl.trainer.core_algos import compute_grpo_outcome_advantage, compute_kl
from verl.trainer.metrics import reduce_metrics
from verl.utils import seqlen_balancing

from orarl.algorithm.groups import Ints
from orarl.integrations.easyr1 import patches, update
from orarl.integrations.easyr1.config import Config
from orarl.integrations.easyr1.dataset import NUMBER
from orarl.integrations.easyr1.oracle_rows import as_rows
from orarl.integrations.easyr1.run_setup import Setup
from orarl.integrations.easyr1.teacher import score_with_teacher
from orarl.integrations.patching import replaced
from orarl.training.group_log import EASYR1_LOG, GroupLog
from orarl.training.placement import Placement, Split, place_rows
from orarl.training.post_selection import spread_over_tokens
from orarl.training.step import Rows, Steps

logger = logging.getLogger(__name__)

_TOKEN_COLUMNS = ["input_ids", "attention_mask", "position_ids", "responses", "response_mask"]
_Pass = Callable[[DataProto], DataProto]


class Trainer(ray_trainer.RayPPOTrainer):
    config: Config
    actor_rollout_ref_wg: Any
    _rows: DataProto  # the rollouts and then the oracles, as `_step` numbers them

    def __init__(self, config: Config, **kwargs: Any) -> None:
        # EasyR1 refuses an estimator that it does not know. This one, like ours, takes any number of rollouts.
        with replaced(config.algorithm, **{"adv_estimator": "reinforce_plus_plus"} if config.uses_oracles else {}):
            super().__init__(config, **kwargs)
        self._setup = Setup(config, self.tokenizer, self.processor, self.train_dataloader.dataset, self.reward_fn)
        grpo, actor = None if config.uses_oracles else compute_grpo_outcome_advantage, config.worker.actor
        self._steps = Steps(
            config.settings, grpo, actor.global_batch_size, config.has_kl_in_reward, self._setup.max_penalty
        )
        self._split = Split(config.ranks, actor.ulysses_size)
        self._group_log = GroupLog(Path(config.trainer.save_checkpoint_path, EASYR1_LOG))

    def fit(self) -> None:
        workers = self.actor_rollout_ref_wg
        self._compute_log_probs, self._compute_ref_log_probs = workers.compute_log_probs, workers.compute_ref_log_probs
        self._update_actor = workers.update_actor
        stages = {"compute_log_probs": self._old_pass, "compute_ref_log_probs": self._reference_pass}
        with patches.fit_with(workers, self._show_advantages, **stages, update_actor=self._update):
            super().fit()

    def _balance_batch(self, batch: DataProto, metrics: dict[str, Any], **_: Any) -> None:
        """Score, add the oracles and drop rows. This is the first call after vLLM has left the GPUs."""
        started, n = time.perf_counter(), self.config.worker.rollout.n
        scoring = self.reward_fn.compute_reward.remote(batch)
        prompts, oracle_scores = self._setup.read_prompts(batch.non_tensor_batch[NUMBER][::n])
        batch.batch["token_level_scores"], parts = ray.get(scoring)
        metrics |= {f"reward/{name}": value for name, value in reduce_metrics(parts).items()}
        metrics["timing_s/reward"] = time.perf_counter() - started

        self._rows = rollouts = batch.select(_TOKEN_COLUMNS, ["uid", "multi_modal_data"])
        scored = np.array([number for number, score in enumerate(oracle_scores) if score is not None], np.intp)
        if len(scored):
            oracles = as_rows(rollouts[scored * n], [prompts[i].oracle for i in scored], self.tokenizer.pad_token_id)
            self._rows = DataProto.concat([rollouts, oracles])
        rows = Rows(
            prompts,
            np.concatenate([np.arange(len(batch)) // n, scored]),
            [False] * len(batch) + [True] * len(scored),
            np.array([*batch.batch["token_level_scores"].sum(-1).tolist(), *(oracle_scores[i] for i in scored)]),
            self._rows.batch["attention_mask"].sum(-1).numpy(),
        )
        self._step = self._steps.begin(self.global_step, rows, metrics)

    def _old_pass(self, batch: DataProto) -> DataProto:
        return self._pass("old_log_probs", None if self._setup.skips_old_pass else self._compute_log_probs)

    def _reference_pass(self, batch: DataProto) -> DataProto:
        output = self._pass("ref_log_probs", self._compute_ref_log_probs)
        if self._step.awaits_kl:
            passed = self._rows.batch[torch.as_tensor(self._step.passed)]
            kl = compute_kl(passed["old_log_probs"], passed["ref_log_probs"], self.config.algorithm.kl_penalty)
            self._step.plan_with_kl(kl, passed["response_mask"], self.kl_ctrl.kl_coef)
        return output

    def _show_advantages(self, batch: DataProto, **_: Any) -> DataProto:
        """For EasyR1's metrics: every rollout's, before the selection."""
        values = self._step.plan.advantages_before_selection[self._step.rollouts]
        columns = batch.batch
        columns["advantages"] = spread_over_tokens(values, columns["token_level_scores"], columns["response_mask"])
        columns["returns"] = columns["advantages"]
        return batch

    def _update(self, batch: DataProto) -> DataProto:
        step, columns, opd = self._step, self._rows.batch, self._steps.settings.objective.opd
        if "file" in self.config.trainer.logger:
            step.log_group(self._group_log, self.global_step, self._decode_responses)
        if not (updates := step.updates()):
            logger.warning("orarl: step %d has no usable oracle, so it makes no update.", self.global_step)
            return DataProto()
        advantages = np.zeros(len(self._rows))
        advantages[step.plan.keep] = step.plan.advantages * opd.task_weight  # each of EasyR1's losses scales with them
        columns["advantages"] = spread_over_tokens(advantages, columns["old_log_probs"], columns["response_mask"])
        columns[update.IS_ORACLE] = torch.as_tensor(step.is_oracle)

        placement, rows = self._place(updates)
        step.metrics.update(placement.metrics, **{"orarl/padding_rows": float(placement.is_padding.sum())})
        if self._setup.teacher is not None:
            self._add_teacher(rows, placement, updates)
        actor = self.config.worker.actor
        has_several = len(updates) * actor.ppo_epochs > 1
        rows.meta_info[update.ORDER] = update.UpdateOrder(self._setup.skips_old_pass, has_several, opd.advantage_clip)
        output = self._update_actor(rows)
        repeats = len(updates) * actor.ppo_epochs * actor.ulysses_size
        step.metrics.update(update.pool_opd_metrics(output.non_tensor_batch, repeats))
        return output

    def _add_teacher(self, rows: DataProto, placement: Placement, updates: list[Ints]) -> None:
        assert self._setup.teacher is not None
        started, notes = time.perf_counter(), self._step.notes()
        prompts = [notes[row].teacher_prompt for row in placement.rows]
        log_probs = score_with_teacher(self.actor_rollout_ref_wg, self._setup.teacher, rows, prompts)
        self._step.metrics["teacher/seconds"] = time.perf_counter() - started

        tokens = self._rows.batch["response_mask"].sum(-1).numpy() * ~self._step.is_oracle
        shares = np.zeros(len(tokens), np.float32)
        for numbers in updates:  # FSDP averages the ranks
            shares[numbers] = (
                self._steps.settings.objective.opd.weight * self._split.ranks / max(tokens[numbers].sum(), 1)
            )
        rows.batch.update(
            {update.TEACHER_LOG_PROBS: log_probs, update.OPD_SHARE: torch.as_tensor(shares[placement.rows])}
        )

    def _pass(self, name: str, compute: _Pass | None) -> DataProto:
        """In the update's own order where that is known, so that the workers decode the media once."""
        values: Tensor = torch.zeros(self._rows.batch["responses"].shape)
        if compute is not None and (updates := [self._step.passed] if self._step.awaits_kl else self._step.updates()):
            placement, rows = self._place(updates)
            is_real = torch.as_tensor(~placement.is_padding)
            values[placement.rows[~placement.is_padding]] = compute(rows).batch[name][is_real].float()
        self._rows.batch[name] = values
        return DataProto.from_dict({name: values[self._step.rollouts]})

    def _place(self, updates: list[Ints]) -> tuple[Placement, DataProto]:
        """Also gives the workers sizes that divide these rows. With dynamic batching, a micro-batch's is a budget."""
        placement, actor, data = (
            place_rows(seqlen_balancing, updates, self._step.lengths, self._split, True),
            self.config.worker.actor,
            self.config.data,
        )
        for_update, for_pass = (
            actor.micro_batch_size_per_device_for_update,
            actor.micro_batch_size_per_device_for_experience,
        )
        if not actor.dynamic_batching:
            split = Split(self.config.ranks)  # the GPUs of one rank gather its rows before they cut them
            for_update = split.micro_batch(for_update, placement.update_size)
            for_pass = split.micro_batch(for_pass, len(placement.rows))
        self.actor_rollout_ref_wg.set_sizes(placement.update_size // self._split.ranks, for_update, for_pass)

        rows = self._rows[placement.rows]
        rows.batch["response_mask"][torch.as_tensor(placement.is_padding)] = 0
        rows.meta_info = {
            **{name: getattr(data, name) for name in ("min_pixels", "max_pixels", "video_fps")},
            "temperature": self.config.worker.rollout.temperature,
            "global_token_num": self._step.lengths[placement.rows[~placement.is_padding]].tolist(),
        }
        return placement, rows

    def _decode_responses(self, numbers: Ints) -> list[str]:
        rows = self._rows.batch[torch.as_tensor(numbers)]
        responses = [row[mask.bool()] for row, mask in zip(rows["responses"], rows["response_mask"], strict=True)]
        return list(self.tokenizer.batch_decode(responses, skip_special_tokens=True))
