"""OraRL in verl's default (V1) trainer. The methods stand in the order in which a step calls them."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl import DataProto
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.debug.metrics import calculate_debug_metrics

from orarl.config import kept_per_group
from orarl.integrations.planner import Planner, Prompt
from orarl.integrations.verl_plugin import host, rows
from orarl.integrations.verl_plugin.batch_sizes import Split, mini_batch
from orarl.integrations.verl_plugin.oracle_loop import ORACLE_COLUMN
from orarl.integrations.verl_plugin.preflight import check_config
from orarl.integrations.verl_plugin.prompts import PromptBuilder, max_length_penalty

logger = logging.getLogger(__name__)

Metrics = dict[str, Any]


@dataclass(frozen=True)
class _PlannedRows:
    sampled: KVBatchMeta  # every rollout, kept or dropped
    oracles: KVBatchMeta  # the oracles that train
    advantages: dict[str, float]  # by key, for the kept rows
    advantages_before_selection: dict[str, float]


class OraRLTrainer(PPOTrainerSync):
    _planned: _PlannedRows
    _actor: Split
    _mini_batch: int  # rows in one update

    def __init__(self, config: DictConfig) -> None:
        self._settings = check_config(config)  # again, for launchers that do not call verl's validate_config
        super().__init__(config)
        self._planner = Planner(self._settings, max_length_penalty(config))
        self._prompts: dict[str, Prompt] = {}  # by uid, in the order of the data
        self._oracle_sessions: dict[str, int] = {}
        self._announced: set[str] = set()
        rollouts = config.actor_rollout_ref.rollout.n
        self._rows_per_prompt = kept_per_group(self._settings.method, rollouts)
        logger.info(
            "orarl: each prompt gets %d rollouts and an oracle; %d rows train.", rollouts, self._rows_per_prompt
        )

    def _init_dataloader(self) -> None:
        super()._init_dataloader()
        generation_config = omega_conf_to_dataclass(self.config.actor_rollout_ref.model).generation_config
        self._builder = PromptBuilder(self.config, self._settings.oracle, self.tokenizer, generation_config)
        self._builder.check(self.train_dataset)

    def _submit_batch_to_rollout(self, batch: TensorDict) -> int:
        """Add one session to each prompt that has an oracle. Validation does not come through here."""
        sessions, oracles = [], []
        for sample in rows.unbind(batch):
            uid, rollouts = sample["uid"], int(sample.get("__rollout_n__", self.config.actor_rollout_ref.rollout.n))
            self._prompts[uid], self._oracle_sessions[uid] = self._builder.build(sample), rollouts
            oracle = self._prompts[uid].oracle
            sessions.append(rollouts + (oracle.fault is None))
            oracles.append({"session": rollouts, "token_ids": oracle.token_ids})
        tensordict_utils.assign_non_tensor_stack(batch, "__rollout_n__", sessions)
        tensordict_utils.assign_non_tensor_stack(batch, ORACLE_COLUMN, oracles)
        tensordict_utils.assign_non_tensor_stack(batch, "agent_name", [host.ORACLE_LOOP] * len(batch))
        return int(super()._submit_batch_to_rollout(batch))

    def _step_once(self, metrics: Metrics, *args: Any, **kwargs: Any) -> KVBatchMeta:
        """Return the sampled rows, not the trained ones: verl's metrics, dumps and clean-up then see what GRPO's do."""
        trained = super()._step_once(metrics, *args, **kwargs)
        sampled = self._planned.sampled
        rows.clear(rows.without(trained, sampled.keys))
        rows.write_per_token(sampled, self._planned.advantages_before_selection, "advantages", "returns")
        return sampled

    def _balance_batch(self, batch: KVBatchMeta, metrics: Metrics, **kwargs: Any) -> KVBatchMeta:
        """Plan the step and drop rows. This is verl's first call after the rewards, before any log-prob pass."""
        number_of = {uid: number for number, uid in enumerate(self._prompts)}
        # Rows arrive as they finish. Ties in the selection go to the earlier row, and must not favour quick ones.
        places = sorted(
            (number_of[uid], session, uid, key) for key in batch.keys for uid, session in [rows.split_key(key)]
        )
        keys = [key for *_, key in places]
        is_oracle = [session == self._oracle_sessions[uid] for _, session, uid, _ in places]
        scores = np.array([row.sum().item() for row in rows.read(batch.select_keys(keys), "rm_scores")["rm_scores"]])

        plan = self._planner.plan(
            list(self._prompts.values()), np.array([place[0] for place in places]), is_oracle, scores
        )
        metrics.update(plan.metrics)
        self._prompts.clear()
        self._oracle_sessions.clear()

        kept = [keys[row] for row in plan.keep]
        self._planned = _PlannedRows(
            sampled=batch.select_keys([key for key, flag in zip(keys, is_oracle, strict=True) if not flag]),
            oracles=batch.select_keys([keys[row] for row in plan.keep if is_oracle[row]]),
            advantages=dict(zip(kept, plan.advantages.tolist(), strict=True)),
            advantages_before_selection=dict(zip(keys, plan.advantages_before_selection.tolist(), strict=True)),
        )
        rows.clear(rows.without(batch, [*kept, *self._planned.sampled.keys]))  # oracles that were left out
        return super()._balance_batch(batch.select_keys(kept), metrics, **kwargs)

    def _get_required_batch_multiple(self, dp_size: int) -> int:
        """verl pads the batch to a multiple of this, which would undo the dropping if it counted `rollout.n`."""
        roles = self.config.actor_rollout_ref
        self._actor = Split.of_role(roles.actor, dp_size)
        kept = roles.actor.ppo_mini_batch_size * self._rows_per_prompt
        self._mini_batch = mini_batch(kept, [self._actor, self._reference])
        if self._mini_batch != kept:
            self._announce(
                f"the ranks cannot share an update's {kept} kept rows evenly, so it takes {self._mini_batch}: "
                "rows of the step's next update, or else padding. A step may then have fewer updates."
            )
        return self._mini_batch

    def _compute_old_log_prob(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """The actor scores the oracle like any row, so its PPO ratio starts at 1."""
        self._fit_micro_batch(batch, "rollout.log_prob_micro_batch_size_per_gpu", self._actor, len(batch))
        batch = super()._compute_old_log_prob(batch, metrics)
        metrics.update(self._describe_sampler(rows.without(batch, self._planned.oracles.keys)))
        return batch

    def _compute_ref_log_prob(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        role = "rollout" if self.ref_in_actor else "ref"
        self._fit_micro_batch(batch, f"{role}.log_prob_micro_batch_size_per_gpu", self._reference, len(batch))
        return super()._compute_ref_log_prob(batch, metrics)

    def _compute_advantage(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """Write the planned advantages. verl's method runs for its rollout correction, on the sampled rows alone."""
        oracles = self._planned.oracles
        with _overridden(self.config, {"algorithm.adv_estimator": "grpo"}):  # its advantages are replaced below
            corrected = super()._compute_advantage(rows.without(batch, oracles.keys), metrics)
        if len(oracles) and "rollout_is_weights" in corrected.fields:
            rows.write_per_token(oracles, dict.fromkeys(oracles.keys, 1.0), "rollout_is_weights")
        return rows.write_per_token(batch, self._planned.advantages, "advantages", "returns")

    def _update_actor(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        self._fit_micro_batch(batch, "actor.ppo_micro_batch_size_per_gpu", self._actor, self._mini_batch)
        # verl takes the product of these two as the rows in one update.
        with _overridden(
            self.config.actor_rollout_ref, {"actor.ppo_mini_batch_size": self._mini_batch, "rollout.n": 1}
        ):
            return super()._update_actor(batch, metrics)

    @cached_property  # asking for the ranks is a call to every worker
    def _reference(self) -> Split:
        if not self.use_reference_policy or self.ref_in_actor:
            return self._actor
        return Split.of_role(self.config.actor_rollout_ref.ref, max(self.ref_policy_wg._query_dispatch_info("ref")) + 1)

    def _fit_micro_batch(self, batch: KVBatchMeta, key: str, split: Split, total_rows: int) -> None:
        """Tell the workers a fixed micro-batch size that divides the kept rows. Dynamic batching does not read it."""
        if (limit := OmegaConf.select(self.config.actor_rollout_ref, key)) is None:
            return
        size = batch.extra_info["micro_batch_size_per_gpu"] = split.micro_batch(limit, total_rows)
        if size != limit:
            self._announce(f"actor_rollout_ref.{key}={limit} does not divide the kept rows; using {size}.")

    def _announce(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            logger.info("orarl: %s", message)

    def _describe_sampler(self, sampled: KVBatchMeta) -> Metrics:
        """verl's entropy and sampler-against-actor metrics, without the oracles, which no sampler produced."""
        actor, rollout = self.config.actor_rollout_ref.actor, self.config.actor_rollout_ref.rollout
        fields = ["entropy", "response_mask"]
        if rollout.calculate_log_probs:
            fields += ["responses", "old_log_probs", "rollout_log_probs"]
        data = rows.read(sampled, *fields).to_padded_tensor()
        entropy = agg_loss(
            data["entropy"], data["response_mask"], actor.loss_agg_mode, loss_scale_factor=actor.loss_scale_factor
        )
        differences = calculate_debug_metrics(DataProto(batch=data)) if rollout.calculate_log_probs else {}
        return {"actor/entropy": entropy.item(), **differences}


@contextlib.contextmanager
def _overridden(config: DictConfig, values: dict[str, Any]) -> Iterator[None]:
    """Change the trainer's own config around one stock method. Workers hold copies, and see no change."""
    before = {key: OmegaConf.select(config, key) for key in values}
    try:
        for key, value in values.items():
            OmegaConf.update(config, key, value)
        yield
    finally:
        for key, value in before.items():
            OmegaConf.update(config, key, value)
