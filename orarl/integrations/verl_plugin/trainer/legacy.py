"""OraRL in RayPPOTrainer (`trainer.use_v1=false`). The methods stand in the order in which a step calls them.

As in V1, the `batch` that verl hands from stage to stage holds the rollouts that get log-prob passes, and no oracle.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import ray
import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from verl import DataProto
from verl.trainer.ppo import ray_trainer
from verl.trainer.ppo.reward import extract_reward
from verl.utils import tracking

from orarl.algorithm.groups import Ints
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout import pixels
from orarl.integrations.verl_plugin.rollout.loops import describe_group, name_loop
from orarl.integrations.verl_plugin.startup.overrides import overridden
from orarl.integrations.verl_plugin.trainer import patches
from orarl.integrations.verl_plugin.trainer.legacy_sampling import (
    LegacyHost,
    append_rows,
    choose_worker,
    sample_whole_groups,
    unbind,
)
from orarl.integrations.verl_plugin.trainer.stage_host import collate
from orarl.integrations.verl_plugin.trainer.stages import KL_FIELDS, Metrics, OraRLStages, WorkerOptions
from orarl.integrations.verl_plugin.worker.token_rows import COUNTED_TOKENS, SAMPLER_METRICS
from orarl.models.passes.packing import TokenRow
from orarl.training.placement import Placement
from orarl.training.post_selection import spread_over_tokens
from orarl.training.rows import RowKind, ScoredRows, unpad_row
from orarl.training.self_check import Sampled

logger = logging.getLogger(__name__)


class _NoStepLeft(Exception):
    """Leaves `fit`, whose loop would take a step in any case."""


class LegacyTrainer(OraRLStages, ray_trainer.RayPPOTrainer):
    _rollouts: DataProto  # all rollouts of the step, as verl made them
    _rows: DataProto  # the rollouts and then the oracles, as `_step` numbers them, with the columns that workers need
    _host: LegacyHost
    _host_class = LegacyHost

    def __init__(self, config: DictConfig, *args: Any, **kwargs: Any) -> None:
        self._configure(config)
        super().__init__(config, *args, **kwargs)
        self._check_data()
        self._use_our_worker()
        self._is_validating = False
        # verl repeats every prompt `rollout.n` times. Where their numbers differ, it gets a prompt for each rollout.
        self._has_own_counts = self._is_adaptive or bool(self._settings.objective.opd.first)

    def fit(self) -> None:
        self._sample_whole_batch = self.async_rollout_manager.generate_sequences
        self._verl_s_estimator = ray_trainer.compute_advantage
        open_logger, describe = tracking.Tracking, ray_trainer.compute_data_metrics

        as_given = OmegaConf.to_container(self.config, resolve=True)
        settings: dict[str, Any] = {"trainer.balance_batch": True}  # verl calls `_balance_batch` only if this is on.
        settings |= {"actor_rollout_ref.rollout.n": 1} if self._has_own_counts else {}

        def keep_logger(**options: Any) -> Any:
            patches.LEGACY_LOGGER.set(tracking, Tracking=open_logger)
            self.logger = open_logger(**options | {"config": as_given})
            return self.logger

        def describe_data(**options: Any) -> Metrics:
            self._step.screened.weigh_prompts_alike(metrics := describe(**options))
            return dict(metrics)

        with (
            overridden(self.config, settings),
            patches.LEGACY_LOGGER.during(tracking, Tracking=keep_logger),
            patches.LEGACY_GROUPS.during(self.async_rollout_manager, generate_sequences=self._sample),
            patches.LEGACY_ADVANTAGES.during(ray_trainer, compute_advantage=self._compute_advantage),
            patches.LEGACY_METRICS.during(ray_trainer, compute_data_metrics=describe_data),
            self._telling_the_user(patches.NO_LEGACY_PROGRESS_BAR, ray_trainer),
        ):
            try:
                super().fit()
            except _NoStepLeft:
                self._shutdown_dump_executor()

    def _load_checkpoint(self) -> None:
        """Also restore the data's order at the end of an epoch, where verl would repeat the first epoch's order.

        Then run the first stage, with the first validation before it. `fit` has no later place that is early enough.
        """
        super()._load_checkpoint()
        ends_an_epoch = self.global_steps and self.global_steps % len(self.train_dataloader) == 0
        if ends_an_epoch and (path := self._resumed_folder() / "data.pt").exists():
            self.train_dataloader.load_state_dict(torch.load(path, weights_only=False))
            next(iter(self.train_dataloader), None)  # ends the restored epoch
        trainer = self.config.trainer
        if trainer.val_only:
            return
        if self._stage.is_pending and trainer.val_before_train:
            self._host.log(self._host.validate(is_step=True))
            self.config.trainer.val_before_train = False
        if not self._run_first_stage():
            raise _NoStepLeft
        self._host.hand_over_data()
        self._host.sleep()  # as `fit` expects

    def _validate(self, *args: Any, **kwargs: Any) -> Any:
        self._is_validating = True
        try:
            return super()._validate(*args, **kwargs)
        finally:
            self._is_validating = False

    def _get_gen_batch(self, batch: DataProto) -> DataProto:
        """Start the oracles beside the rollouts. Each is a call of its own, because a failed row fails its call."""
        if self._is_validating:
            return super()._get_gen_batch(batch)
        new = unbind(batch)
        self._prompts, counts = self._builder.allot(new, self._rollouts_per_prompt)
        self._counts, self._group_of_row = counts, np.repeat(np.arange(len(counts)), counts)
        self._first_rows = np.cumsum([0, *counts])
        repeats = np.arange(len(counts))
        if self._has_own_counts:
            returned = [prompt.sample for prompt in self._prompts[len(new) :]]
            repeats = self._group_of_row
            rows = DataProto.from_single_dict(collate([*new, *returned])).select_idxs(repeats)
            batch.batch, batch.non_tensor_batch = rows.batch, rows.non_tensor_batch
        samples, workers = super()._get_gen_batch(batch), self.async_rollout_manager.agent_loop_workers
        groups = [describe_group(p, count, stores_pixels=False) for p, count in zip(self._prompts, counts, strict=True)]
        if self.config.algorithm.adv_estimator != "remax":  # Its greedy row runs apart from its group.
            samples.non_tensor_batch[switch.GROUP_COLUMN] = np.array(groups, dtype=object)[repeats]
            loops = [name_loop(group) for group in groups]
            samples.non_tensor_batch["agent_name"] = np.array(loops, dtype=object)[repeats]
        self._replays = {}
        for number in (number for number, group in enumerate(groups) if group["oracle_turns"]):
            row = samples.select_idxs([int(np.searchsorted(repeats, number))])
            values = {"session_id": counts[number], "global_steps": self.global_steps}
            row.non_tensor_batch |= {name: np.array([value], dtype=object) for name, value in values.items()}
            row.meta_info = {"global_steps": self.global_steps}
            self._replays[number] = choose_worker(workers, number, len(counts)).generate_sequences.remote(row)
        return samples

    def _sample(self, rows: DataProto) -> DataProto:
        if self._is_validating or not self._has_own_counts:
            return self._sample_whole_batch(rows)
        return sample_whole_groups(self.async_rollout_manager, rows, self._group_of_row)

    def _balance_batch(self, batch: DataProto, metrics: Metrics, **kwargs: Any) -> None:
        """Begin the step and drop rows, in place. This is verl's first call after the rewards."""
        firsts = self._first_rows
        oracles = self._collect_oracles()
        if "rm_scores" not in batch.batch:
            self._ask_reward_model(batch, oracles)
        oracles = {number: oracle for number, oracle in oracles.items() if oracle.batch["rm_scores"].isfinite().all()}
        prompt_of_row = np.array([*self._group_of_row, *oracles])
        for number, oracle in oracles.items():
            if not self._prompts[number].loop:  # The user's own loop returns the oracle with its pixels.
                shared, _ = pixels.split(batch.non_tensor_batch["multi_modal_inputs"][firsts[number]])
                oracle.non_tensor_batch["multi_modal_inputs"][0].update(shared)
        parts = [batch, *oracles.values()]
        names = [name for name in batch.batch.keys() if name in parts[-1].batch]  # noqa: SIM118 (not a dict)
        self._rows = DataProto.concat([part.select(names, ["multi_modal_inputs"], []) for part in parts])
        self._rows.non_tensor_batch |= {
            "uid": batch.non_tensor_batch["uid"][firsts[prompt_of_row]],
            "session_id": np.array(
                [*np.arange(len(batch)) - firsts[self._group_of_row], *(self._counts[n] for n in oracles)]
            ),
            "global_steps": np.full(len(self._rows), self.global_steps),
        }
        has_score = self._rows.batch["rm_scores"].isfinite().all(-1)
        if not has_score.all():
            self._rows, prompt_of_row = self._rows.select_idxs(has_score.numpy()), prompt_of_row[has_score.numpy()]
            batch.reorder(has_score[: len(batch)].nonzero()[:, 0])
        self._rollouts = DataProto(batch.batch, batch.non_tensor_batch, dict(batch.meta_info))

        columns = self._rows.batch
        scores, lengths = columns["rm_scores"].sum(-1).numpy(), columns["attention_mask"].sum(-1).numpy()
        kinds = [RowKind.SAMPLED] * len(batch) + [RowKind.ORACLE] * len(oracles)
        prompt_lengths = columns["attention_mask"][:, : columns["prompts"].shape[1]].sum(-1).numpy()
        scored = ScoredRows(
            self._prompts, prompt_of_row, kinds, scores, lengths, prompt_lengths, self._read_tokens, self._counts
        )
        self._before_passes(scored, metrics)
        batch.reorder(torch.as_tensor(self._passed_rollouts))
        if self._bypasses_old_pass and not self._speed.skip_old_pass:  # verl makes no pass, but the oracles need one
            columns["old_log_probs"] = columns["rollout_log_probs"].clone()
            if len(passed_oracles := self._step.screened.oracles(self._step.passed)):
                self._run_old_pass(passed_oracles)

    @property
    def _passed_rollouts(self) -> Ints:
        return self._step.screened.rollouts(self._step.passed)

    def _compute_old_log_prob(self, batch: DataProto) -> tuple[DataProto, float]:
        if self._speed.skip_old_pass:  # verl needs the columns. What it makes of them is discarded.
            blank = batch.batch.get("rollout_log_probs", torch.zeros_like(batch.batch["rm_scores"]))
            return DataProto.from_dict({"old_log_probs": blank, "entropys": torch.zeros_like(blank)}), 0.0
        names, mfu = self._run_old_pass(self._step.passed)
        return self._read(self._passed_rollouts, *names), mfu

    def _compute_ref_log_prob(self, batch: DataProto) -> DataProto:
        placement, options = self._place_reference_pass()
        self._write_output(placement, super()._compute_ref_log_prob(self._placed(placement, options)))
        if self._step.plan is None:
            self._measure_kl(self._read(self._step.passed, *KL_FIELDS).batch)
        return self._read(self._passed_rollouts, "ref_log_prob")

    def _compute_advantage(self, batch: DataProto, **options: Any) -> DataProto:
        """Take over verl's rollout correction. Return every rollout, so that its metrics and dumps are GRPO's."""
        step, columns = self._step.screened, self._rows.batch
        columns[COUNTED_TOKENS] = columns["response_mask"].clone()
        if self._speed.skip_old_pass:
            for name in [name for name in step.metrics if name.startswith(SAMPLER_METRICS)]:
                del step.metrics[name]
        else:
            if "rollout_is_weights" in batch.batch:
                columns["rollout_is_weights"] = columns["response_mask"].float()  # an oracle's weights stay 1
            corrected = {name: batch.batch[name] for name in ("response_mask", "rollout_is_weights") if name in columns}
            self._write(self._passed_rollouts, corrected)
        if not self._plans_advantages:
            batch = self._verl_s_estimator(batch, **options)
            columns["advantages"] = batch.batch["advantages"]
            self._after_passes(columns)
            return batch
        self._after_passes()
        plan = self._update.plan
        columns["advantages"] = spread_over_tokens(
            plan.advantage_of_row, columns["rm_scores"], columns["response_mask"]
        )

        shown = self._rollouts.batch
        scores = shown["token_level_scores"] = shown["rm_scores"]
        shown["token_level_rewards"] = batch.batch["token_level_rewards"] if self._step.plan is None else scores
        before_selection = plan.advantages_before_selection[step.rollouts()]
        shown["advantages"] = spread_over_tokens(before_selection, scores, shown["response_mask"])
        shown["returns"] = shown["advantages"]
        self._rollouts.meta_info["global_token_num"] = step.rows.lengths[step.rollouts()].tolist()
        return self._rollouts

    def _update_actor(self, batch: DataProto) -> DataProto:
        placement, options = self._place_updates()
        with self._updates_of(placement):
            output = super()._update_actor(self._placed(placement, options))
        self._name_own_metrics(output.meta_info["metrics"])
        self._end_step(output.meta_info["metrics"])
        return output

    def _log_rollout_data(self, batch: DataProto, reward_extra_infos_dict: Any, *args: Any) -> None:
        """Log the reward function's extra values for every rollout. verl has read them from the passed rows alone."""
        super()._log_rollout_data(batch, extract_reward(batch)[1], *args)

    def _collect_oracles(self) -> dict[int, DataProto]:
        oracles = {}
        for number, replay in self._replays.items():
            try:
                oracles[number] = ray.get(replay)
            except ray.exceptions.RayTaskError:
                logger.exception("orarl: the oracle of [%s] failed.", self._prompts[number].oracle.sample)
        return oracles

    def _ask_reward_model(self, rollouts: DataProto, oracles: Mapping[int, DataProto]) -> None:
        """Score all rows, in place. A reward model on the training GPUs wakes once, and verl would wake it later."""
        rows = append_rows(rollouts, {self._first_rows[number]: oracle for number, oracle in oracles.items()})
        scores = self._compute_reward_colocate(rows)
        rollouts.union(scores[: len(rollouts)])
        for oracle, of_oracle in zip(oracles.values(), scores.batch["rm_scores"][len(rollouts) :], strict=True):
            oracle.batch["rm_scores"] = of_oracle[None]

    def _run_old_pass(self, rows: Ints) -> tuple[list[str], float]:
        """Return the names of the columns that it wrote, and verl's utilisation figure."""
        placement, options = self._place_old_pass(rows)
        output, mfu = super()._compute_old_log_prob(self._placed(placement, options))
        self._write_output(placement, output)
        return list(output.batch.keys()), mfu

    def _placed(self, placement: Placement, options: WorkerOptions) -> DataProto:
        batch = self._rows.select_idxs(placement.rows)
        for name in {"response_mask", COUNTED_TOKENS} & set(batch.batch.keys()):
            batch.batch[name][torch.as_tensor(placement.is_padding)] = 0
        media = batch.non_tensor_batch["multi_modal_inputs"][~placement.is_padding]
        batch.meta_info = {
            "images_seqlens": [int(length) for inputs in media for length in inputs.get("images_seqlens", ())],
            "temperature": self.config.actor_rollout_ref.rollout.temperature,
            "global_token_num": self._step.screened.rows.lengths[placement.rows[~placement.is_padding]].tolist(),
            **options,
        }
        return batch

    def _read_tokens(self, numbers: Ints) -> list[TokenRow]:
        return list(map(self._read_token_row, numbers.tolist()))

    def _read_token_row(self, number: int) -> TokenRow:
        row, media = self._rows.batch[number], self._rows.non_tensor_batch["multi_modal_inputs"][number]
        return unpad_row(row, len(row["prompts"]), media)

    def _read_sampled(self, number: int) -> Sampled | None:
        row = self._rows.batch[number]
        if "rollout_log_probs" not in row:
            return None
        return Sampled(self._read_token_row(number), row["rollout_log_probs"], row["response_mask"])

    def _read(self, rows: Ints, *names: str) -> DataProto:
        return DataProto(self._rows.batch.select(*names)[torch.as_tensor(rows)])

    def _write(self, rows: Ints, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            if name not in self._rows.batch:
                self._rows.batch[name] = value.new_zeros(len(self._rows), *value.shape[1:])
            self._rows.batch[name][torch.as_tensor(rows)] = value

    def _write_output(self, placement: Placement, output: DataProto) -> None:
        self._write(placement.rows[~placement.is_padding], output.batch[torch.as_tensor(~placement.is_padding)])
