"""OraRL in verl's default (V1) trainer. The methods stand in the order in which a step calls them.

The `batch` that verl hands from stage to stage holds the rollouts that get log-prob passes, and no oracle.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import ray
import transfer_queue as tq
from omegaconf import DictConfig
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1 import trainer_base
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

from orarl.algorithm.groups import Ints
from orarl.errors import OraRLError
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout import pixels
from orarl.integrations.verl_plugin.rollout.loops import GROUP_FORMAT
from orarl.integrations.verl_plugin.startup.overrides import overridden
from orarl.integrations.verl_plugin.trainer import patches, v1_rows
from orarl.integrations.verl_plugin.trainer.group_filter import GroupFilter
from orarl.integrations.verl_plugin.trainer.stages import KL_FIELDS, Metrics, OraRLStages, WorkerOptions
from orarl.integrations.verl_plugin.trainer.v1_rows import TRAINING, V1Host, V1Sampling, as_batch
from orarl.integrations.verl_plugin.trainer.watchdog import watching
from orarl.integrations.verl_plugin.worker.own_log_probs import describe_sampler
from orarl.models.passes.packing import TokenRow
from orarl.oracles.oracle import Fault
from orarl.samples.sample import FORMAT_KEY, check_format
from orarl.training.placement import Placement
from orarl.training.rows import ScoredRows
from orarl.training.self_check import Sampled

_POLL_SECONDS = 0.1  # how often the trainer looks for finished rollouts


class V1Stages(OraRLStages, PPOTrainer):
    """What the synchronous and the asynchronous trainer have in common."""

    _rows: KVBatchMeta  # all rows of the step, as `_step` numbers them
    _host_class = V1Host

    def __init__(self, config: DictConfig) -> None:
        self._configure(config)
        super().__init__(config)
        interval = min(self.replay_buffer.poll_interval, _POLL_SECONDS)
        patches.POLL_OFTEN.set(self.replay_buffer, poll_interval=interval)
        self._filters = self.replay_buffer.filter_groups_metric is not None
        # If verl may replace a group, it asks for prompts one by one, so they can share no budget and none comes back.
        self._refills = self._filters or self.replay_buffer.sync_refill_failed_groups or self.trainer_mode != "sync"

    def _init_dataloader(self) -> None:
        super()._init_dataloader()
        self._check_data()

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        self._use_our_worker()

    def fit(self, agent_loop_manager: Any) -> None:
        helpers = {
            "agent loop worker": agent_loop_manager.agent_loop_workers,
            "reward worker": self.reward_loop_manager.reward_loop_workers,
            "TransferQueue controller": [ray.get_actor("TransferQueueController", namespace="transfer_queue")],
        }
        self._sampling = V1Sampling(super()._submit_batch_to_rollout)
        if self._refills and self._run.uses_oracles:
            self._filter = GroupFilter(self.replay_buffer, self._sampling)
        # The death of any actor but these helpers fails a call.
        with watching(helpers), self._telling_the_user(patches.NO_PROGRESS_BAR, trainer_base):
            super().fit(agent_loop_manager)

    def on_train_begin(self) -> None:
        """verl calls this after the first validation, when it has already counted up to its next step."""
        self.global_steps -= 1
        self._host.is_awake = True
        if self._run_first_stage():
            self._host.wake()
            self._host.is_awake = False  # From here on, the stage is called only while a step has it asleep.
            self.global_steps += 1
            super().on_train_begin()
        else:
            self.total_training_steps = -1

    def _submit_batch_to_rollout(self, batch: TensorDict) -> int:
        """Add one session to each prompt that has an oracle. Validation does not come through here."""
        samples, n = v1_rows.unbind(batch), self.config.actor_rollout_ref.rollout.n
        if self._refills:
            prompts = list(map(self._builder.build, samples))
            fewest = max(self._settings.sampling.round_size, 2)  # The filter compares a group's rollouts.
            rollouts = [min(fewest, n) if self._is_adaptive and prompt.has_oracle else n for prompt in prompts]
        else:
            prompts, rollouts = self._builder.allot(samples, n)
        for place, sample in enumerate(samples):
            if (own := sample.get("__rollout_n__")) is not None:
                rollouts[place] = min(int(own), rollouts[place]) if self._is_adaptive else int(own)
        if returned := [prompt.sample for prompt in prompts[len(samples) :]]:
            batch = as_batch([*samples, *returned], self.global_steps)
        self._sampling.begin(batch, prompts, rollouts)
        return len(samples)

    def _step_once(self, metrics: Metrics, timing_raw: dict[str, float], sample_batch_size: int) -> KVBatchMeta:
        """Return every rollout, not the trained rows: verl's metrics, dumps and clean-up then see what GRPO's do."""
        sampling = self._sampling
        returned = sum(prompt.has_returned for prompt in sampling.prompts.values())
        super()._step_once(metrics, timing_raw, sample_batch_size + returned)
        self._end_step(metrics)
        step = self._step.screened
        rollouts = v1_rows.take(self._rows, step.rollouts())
        v1_rows.clear(v1_rows.take(self._rows, step.oracles()))
        waiting = set(v1_rows.list_requests())
        sampling.keep_only(waiting)
        pixels.keep_only(waiting)
        if self._plans_advantages:
            advantages = self._update.plan.advantages_before_selection[step.rollouts()]
            v1_rows.write_per_token(rollouts, advantages, "advantages", "returns")
        return rollouts

    def _balance_batch(self, batch: KVBatchMeta, metrics: Metrics, **kwargs: Any) -> KVBatchMeta:
        """Begin the step and drop rows. This is verl's first call after the rewards, before any log-prob pass."""
        sampling = self._sampling
        if self._plans_advantages and not all(key.endswith("_0") for key in batch.keys):
            raise OraRLError(
                "The agent loop returned several rows for one rollout, and the method can rank only one. Make it "
                "return one AgentLoopOutput, or train with algorithm.adv_estimator=grpo +orarl=fast."
            )
        # Rows arrive as they finish. Ties in the selection go to the earlier row, and must not favour quick ones.
        self._rows = batch.select_keys(sorted(batch.keys, key=sampling.place))
        groups = [sampling.group(key) for key in self._rows.keys]
        numbers = {uid: n for n, uid in enumerate(dict.fromkeys(groups) if self._refills else sampling.prompts)}
        if self._filters and self._run.uses_oracles:
            metrics["orarl/groups_saved"] = float(sum(self._filter.is_saved.get(uid, False) for uid in numbers))
        scored = ScoredRows(
            [sampling.prompts[uid] for uid in numbers],
            np.array([numbers[uid] for uid in groups]),
            [sampling.kind(key) for key in self._rows.keys],
            np.array(v1_rows.read_scores(self._rows)),
            np.array([tag["seq_len"] for tag in self._rows.tags]),
            np.array([tag["prompt_len"] for tag in self._rows.tags]),
            self._read_tokens,
            [len(sampling.rollout_keys(uid)) for uid in numbers],
        )
        self._before_passes(scored, metrics)
        return v1_rows.take(self._rows, self._step.screened.rollouts(self._step.passed))

    def _compute_old_log_prob(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """Run the old pass. The oracles get it even in bypass mode, so that their PPO ratio starts at 1."""
        if self._speed.skip_old_pass:
            return batch
        bypasses = self._bypasses_old_pass
        if bypasses:
            super()._compute_old_log_prob(batch, metrics)
        numbers = self._step.screened.oracles(self._step.passed) if bypasses else self._step.passed
        if len(numbers):
            no_bypass = overridden(self.config, {"algorithm.rollout_correction.bypass_mode": False} if bypasses else {})
            with no_bypass, self._placed(*self._place_old_pass(numbers)) as passed:
                super()._compute_old_log_prob(passed, {})
        if not bypasses:
            metrics.update(self._describe_sampler(batch))
        return batch

    def _compute_ref_log_prob(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        with self._placed(*self._place_reference_pass()) as passed:
            super()._compute_ref_log_prob(passed, metrics)
        if self._step.plan is None:
            columns = v1_rows.read(v1_rows.take(self._rows, self._step.passed), *KL_FIELDS).to_padded_tensor()
            self._measure_kl(columns)
        return batch

    def _compute_advantage(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """Write the planned advantages. verl's method runs for its KL controller and its rollout correction."""
        if not self._plans_advantages:
            return self._use_verl_s_estimator(batch, metrics)
        self._after_passes()
        plan, oracles = self._update.plan, v1_rows.take(self._rows, self._step.screened.oracles(self._step.passed))
        if not self._speed.skip_old_pass:
            with overridden(self.config, {"algorithm.adv_estimator": "grpo"}):  # its advantages are replaced below
                corrected = super()._compute_advantage(batch, metrics)
            if len(oracles) and "rollout_is_weights" in corrected.fields:
                v1_rows.write_per_token(oracles, [1.0] * len(oracles), "rollout_is_weights")
        v1_rows.write_per_token(v1_rows.take(self._rows, plan.keep), plan.advantages, "advantages", "returns")
        return batch

    def _update_actor(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        placement, options = self._place_updates()
        with self._placed(placement, options) as kept, self._updates_of(placement):
            super()._update_actor(kept, metrics)
        self._name_own_metrics(metrics)
        return batch

    def _compute_metrics(self, batch: KVBatchMeta, metrics: Metrics, *args: Any, **kwargs: Any) -> None:
        super()._compute_metrics(batch, metrics, *args, **kwargs)
        self._step.screened.weigh_prompts_alike(metrics)

    def _use_verl_s_estimator(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """Without an old pass the update makes the rollout correction, which bypass mode keeps verl from making."""
        corrects_later = self._speed.skip_old_pass and self.config.algorithm.get("rollout_correction") is not None
        with overridden(self.config, {"algorithm.rollout_correction.bypass_mode": True} if corrects_later else {}):
            super()._compute_advantage(batch, metrics)
        self._after_passes(v1_rows.read(batch, "advantages", "response_mask").to_padded_tensor())
        return batch

    @contextlib.contextmanager
    def _placed(self, placement: Placement, options: WorkerOptions) -> Iterator[KVBatchMeta]:
        padding = v1_rows.copy_as_padding(self._rows, placement.rows[placement.is_padding].tolist())
        copies = iter(padding.keys)
        keys = [
            next(copies) if is_padding else self._rows.keys[row]
            for row, is_padding in zip(placement.rows, placement.is_padding, strict=True)
        ]
        joined = KVBatchMeta(self._rows.keys + padding.keys, self._rows.tags + padding.tags, self._rows.partition_id)
        batch = joined.select_keys(keys)
        batch.extra_info = {**self._rows.extra_info, **options}
        yield batch
        v1_rows.clear(padding)

    def _read_token_row(self, number: int) -> TokenRow:
        row = v1_rows.read_whole(self._rows, number)
        return TokenRow(row["prompts"], row["responses"], row["position_ids"], row.get("multi_modal_inputs") or None)

    def _read_sampled(self, number: int) -> Sampled | None:
        is_old = (self._rows.tags[number]["min_global_steps"] or 0) < self.global_steps - 1
        row = v1_rows.read_whole(self._rows, number)
        if "rollout_log_probs" not in row or (is_old and self.trainer_mode != "sync"):
            return None
        return Sampled(self._read_token_row(number), row["rollout_log_probs"], row["response_mask"])

    def _read_tokens(self, numbers: Ints) -> list[TokenRow]:
        columns = v1_rows.read(v1_rows.take(self._rows, numbers), "prompts", "responses")
        return list(map(TokenRow, columns["prompts"].unbind(), columns["responses"].unbind()))

    def _describe_sampler(self, rollouts: KVBatchMeta) -> Metrics:
        roles, fields = self.config.actor_rollout_ref, ["entropy", "response_mask"]
        if roles.rollout.calculate_log_probs:
            fields += ["responses", "old_log_probs", "rollout_log_probs"]
        return describe_sampler(v1_rows.read(rollouts, *fields).to_padded_tensor(), roles.actor)


class V1Trainer(V1Stages, PPOTrainerSync):
    """The synchronous trainer, which is verl's default."""


class AsyncTrainer(V1Stages, PPOTrainerColocateAsync):
    """The asynchronous trainer on shared GPUs (`trainer.v1.trainer_mode=colocate_async`).

    A group's rollouts may come from older weights. Its oracle comes from none: it gets its old log-probs from the actor
    in the step that trains it, and no correction for the sampler applies to it.
    """

    def _reissue_inflight_prompts(self, partition_id: str = TRAINING) -> int:
        """Take up the groups of a checkpoint. verl has restored their samples, and will restart the unfinished ones."""
        for uid in v1_rows.list_requests():  # one at a time, because a stock run's samples lack our columns
            [sample] = v1_rows.unbind(tq.kv_batch_get(keys=[uid], partition_id=TRAINING))
            self._restore_group(uid, sample)
        return super()._reissue_inflight_prompts(partition_id)

    def _restore_group(self, uid: str, sample: dict[str, Any]) -> None:
        rollouts, has_oracle = int(sample.get("__rollout_n__", self.config.actor_rollout_ref.rollout.n)), False
        if group := sample.get(switch.GROUP_COLUMN):
            check_format(self._resumed_folder() / "transfer_queue", group[FORMAT_KEY], GROUP_FORMAT)
            sample = sample | {"agent_name": group["loop"] or switch.SINGLE_TURN_LOOP}
            has_oracle = bool(group["oracle_turns"])
        prompt = self._builder.build(sample)
        if prompt.oracle.fault is None and not has_oracle:
            late = replace(prompt.oracle, fault=Fault.MISSING, reason="was not yet known when its group began")
            prompt = replace(prompt, oracle=prompt.replaced_oracle or late, replaced_oracle=None)
        self._sampling.add_group(uid, prompt, rollouts - has_oracle)
