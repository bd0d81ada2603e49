"""OraRL in RayPPOTrainer (`trainer.use_v1=false`). The methods stand in the order in which a step calls them.

As in V1, the `batch` that verl hands from stage to stage holds the rollouts that get log-prob passes, and no oracle.
"""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import ray
import torch
from omegaconf import DictConfig
from torch import Tensor
from verl import DataProto
from verl.trainer.ppo import ray_trainer
from verl.trainer.ppo.reward import extract_reward

from orarl.algorithm.groups import Ints
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout import pixels
from orarl.integrations.verl_plugin.rollout.replay import describe_group, name_loop
from orarl.integrations.verl_plugin.startup.overrides import overridden
from orarl.integrations.verl_plugin.trainer import patches
from orarl.integrations.verl_plugin.trainer.legacy_sampling import Round, add_rounds, choose_worker, sample_in_rounds
from orarl.integrations.verl_plugin.trainer.stages import KL_FIELDS, Metrics, OraRLStages, WorkerOptions
from orarl.integrations.verl_plugin.worker.batch_keys import COUNTED_TOKENS, SAMPLER_METRICS
from orarl.models.passes.packing import TokenRow
from orarl.training.placement import Placement
from orarl.training.post_selection import spread_over_tokens
from orarl.training.rounds import Rounds
from orarl.training.rows import RowKind, ScoredRows, unpad_row

logger = logging.getLogger(__name__)


class LegacyTrainer(OraRLStages, ray_trainer.RayPPOTrainer):
    _rollouts: DataProto  # all rollouts of the step, as verl made them
    _rows: DataProto  # the rollouts and then the oracles, as `_step` numbers them, with the columns that workers need

    def __init__(self, config: DictConfig, *args: Any, **kwargs: Any) -> None:
        self._configure(config)
        super().__init__(config, *args, **kwargs)
        self._check_data()
        self._use_our_worker()
        self._is_validating = False

    def fit(self) -> None:
        self._sample_whole_batch = self.async_rollout_manager.generate_sequences
        self._verl_s_estimator = ray_trainer.compute_advantage
        with (
            patches.LEGACY_ROUNDS.during(self.async_rollout_manager, generate_sequences=self._sample),
            patches.LEGACY_ADVANTAGES.during(ray_trainer, compute_advantage=self._compute_advantage),
        ):
            super().fit()

    def _load_checkpoint(self) -> None:
        """Also restore the data's order at the end of an epoch, where verl would repeat the first epoch's order."""
        super()._load_checkpoint()
        ends_an_epoch = self.global_steps and self.global_steps % len(self.train_dataloader) == 0
        if ends_an_epoch and (path := self._resumed_folder() / "data.pt").exists():
            self.train_dataloader.load_state_dict(torch.load(path, weights_only=False))
            next(iter(self.train_dataloader), None)  # ends the restored epoch

    def _validate(self, *args: Any, **kwargs: Any) -> Any:
        self._is_validating = True
        try:
            return super()._validate(*args, **kwargs)
        finally:
            self._is_validating = False

    def _get_gen_batch(self, batch: DataProto) -> DataProto:
        """Start the oracles beside the rollouts. Each is a call of its own, because a failed row fails its call."""
        samples = super()._get_gen_batch(batch)
        if self._is_validating:
            return samples
        self._prompts = [self._builder.build(samples[number].non_tensor_batch) for number in range(len(samples))]
        self._rounds = Rounds(self._sampling_settings, self.config.actor_rollout_ref.rollout.n, self._prompts)
        workers, n = self.async_rollout_manager.agent_loop_workers, self._rounds.size
        groups = [describe_group(prompt, n, stores_pixels=False) for prompt in self._prompts]
        if self.config.algorithm.adv_estimator != "remax":  # Its greedy row runs apart from its group.
            samples.non_tensor_batch[switch.GROUP_COLUMN] = np.array(groups, dtype=object)
            samples.non_tensor_batch["agent_name"] = np.array([name_loop(group) for group in groups], dtype=object)
        self._replays = {}
        for number in (number for number, group in enumerate(groups) if group["oracle_turns"]):
            row = samples.select_idxs([number])
            values = {"session_id": n, "global_steps": self.global_steps}
            row.non_tensor_batch |= {name: np.array([value], dtype=object) for name, value in values.items()}
            row.meta_info = {"global_steps": self.global_steps}
            self._replays[number] = choose_worker(workers, number, len(samples)).generate_sequences.remote(row)
        # verl samples `rollout.n` rows for each prompt, and then calls `_balance_batch` only if that setting is on.
        self._while_sampling = contextlib.ExitStack()
        settings = {"actor_rollout_ref.rollout.n": n, "trainer.balance_batch": True}
        self._while_sampling.enter_context(overridden(self.config, settings))
        return samples

    def _sample(self, rows: DataProto) -> DataProto:
        """Return the first rounds, which are all that verl expects. `_balance_batch` adds any further ones."""
        self._further_rounds: list[Round] = []
        if self._is_validating or not self._rounds.has_further_rounds:
            return self._sample_whole_batch(rows)
        first, self._further_rounds = sample_in_rounds(self.async_rollout_manager, rows, self._rounds)
        return first

    def _balance_batch(self, batch: DataProto, metrics: Metrics, **kwargs: Any) -> None:
        """Begin the step and drop rows, in place. This is verl's first call after the rewards."""
        self._while_sampling.close()
        n = self._rounds.size
        groups = [*range(len(self._prompts)), *(further.group for further in self._further_rounds)]
        if self._further_rounds:
            add_rounds(batch, self._further_rounds, n)
        oracles = self._collect_oracles()
        if "rm_scores" not in batch.batch:
            self._ask_reward_model(batch, oracles)
        self._rollouts = DataProto(batch.batch, batch.non_tensor_batch, dict(batch.meta_info))
        prompt_of_row = np.array([*np.repeat(groups, n), *oracles])
        for number, oracle in oracles.items():
            if not self._prompts[number].loop:  # The user's own loop returns the oracle with its pixels.
                shared, _ = pixels.split(batch.non_tensor_batch["multi_modal_inputs"][number * n])
                oracle.non_tensor_batch["multi_modal_inputs"][0].update(shared)
        parts = [batch, *oracles.values()]
        names = [name for name in batch.batch.keys() if name in parts[-1].batch]  # noqa: SIM118 (not a dict)
        self._rows = DataProto.concat([part.select(names, ["multi_modal_inputs"], []) for part in parts])
        self._rows.non_tensor_batch |= {
            "uid": batch.non_tensor_batch["uid"][prompt_of_row * n],
            "session_id": np.array([*np.arange(len(batch)) % n, *[n] * len(oracles)]),
            "global_steps": np.full(len(self._rows), self.global_steps),
        }

        columns = self._rows.batch
        scores, lengths = columns["rm_scores"].sum(-1).numpy(), columns["attention_mask"].sum(-1).numpy()
        kinds = [RowKind.SAMPLED] * len(batch) + [RowKind.ORACLE] * len(oracles)
        prompt_lengths = columns["attention_mask"][:, : columns["prompts"].shape[1]].sum(-1).numpy()
        scored = ScoredRows(self._prompts, prompt_of_row, kinds, scores, lengths, self._read_responses)
        self._begin_step(scored, prompt_lengths, metrics)
        batch.reorder(torch.as_tensor(self._step.passed_rollouts))
        if self._bypasses_old_pass and not self._speed.skip_old_pass:  # verl makes no pass, but the oracles need one
            columns["old_log_probs"] = columns["rollout_log_probs"].clone()
            if len(self._step.passed_oracles):
                self._run_old_pass(self._step.passed_oracles)

    def _compute_old_log_prob(self, batch: DataProto) -> tuple[DataProto, float]:
        if self._speed.skip_old_pass:  # verl needs the columns. What it makes of them is discarded.
            blank = batch.batch.get("rollout_log_probs", torch.zeros_like(batch.batch["rm_scores"]))
            return DataProto.from_dict({"old_log_probs": blank, "entropys": torch.zeros_like(blank)}), 0.0
        names, mfu = self._run_old_pass(self._step.passed)
        return self._read(self._step.passed_rollouts, *names), mfu

    def _compute_ref_log_prob(self, batch: DataProto) -> DataProto:
        placement, options = self._place_reference_pass()
        self._write_output(placement, super()._compute_ref_log_prob(self._placed(placement, options)))
        if self._step.awaits_kl:
            self._plan_with_kl(self._read(self._step.passed, *KL_FIELDS).batch)
        return self._read(self._step.passed_rollouts, "ref_log_prob")

    def _compute_advantage(self, batch: DataProto, **options: Any) -> DataProto:
        """Take over verl's rollout correction. Return every rollout, so that its metrics and dumps are GRPO's."""
        step, columns = self._step, self._rows.batch
        columns[COUNTED_TOKENS] = columns["response_mask"].clone()
        if self._speed.skip_old_pass:
            for name in [name for name in step.metrics if name.startswith(SAMPLER_METRICS)]:
                del step.metrics[name]
        else:
            if "rollout_is_weights" in batch.batch:
                columns["rollout_is_weights"] = columns["response_mask"].float()  # an oracle's weights stay 1
            corrected = {name: batch.batch[name] for name in ("response_mask", "rollout_is_weights") if name in columns}
            self._write(step.passed_rollouts, corrected)
        if not self._plans_advantages:
            batch = self._verl_s_estimator(batch, **options)
            columns["advantages"] = batch.batch["advantages"]
            self._adopt_advantages(columns)
            return batch
        columns["advantages"] = spread_over_tokens(step.advantages, columns["rm_scores"], columns["response_mask"])

        shown = self._rollouts.batch
        scores = shown["token_level_scores"] = shown["rm_scores"]
        shown["token_level_rewards"] = batch.batch["token_level_rewards"] if step.awaits_kl else scores
        shown["advantages"] = spread_over_tokens(step.rollout_advantages, scores, shown["response_mask"])
        shown["returns"] = shown["advantages"]
        self._rollouts.meta_info["global_token_num"] = step.lengths[step.rollouts].tolist()
        return self._rollouts

    def _update_actor(self, batch: DataProto) -> DataProto:
        if not (placed := self._place_updates()):
            return DataProto(meta_info={"metrics": {}})
        with self._updates_of(placed[0]):
            output = super()._update_actor(self._placed(*placed))
        self._name_own_metrics(output.meta_info["metrics"])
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
        rows = DataProto(rollouts.batch, rollouts.non_tensor_batch)
        add_rounds(rows, [Round(*pair) for pair in oracles.items()], self._rounds.size)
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
            "global_token_num": self._step.lengths[placement.rows[~placement.is_padding]].tolist(),
            **options,
        }
        return batch

    def _read_responses(self, numbers: Ints) -> list[list[int]]:
        columns = self._read(numbers, "responses", "attention_mask").batch
        masks = columns["attention_mask"][:, -columns["responses"].shape[1] :].bool()
        return [tokens[mask].tolist() for tokens, mask in zip(columns["responses"], masks, strict=True)]

    def _read_token_row(self, number: int) -> TokenRow:
        row, media = self._rows.batch[number], self._rows.non_tensor_batch["multi_modal_inputs"][number]
        return unpad_row(row, len(row["prompts"]), media)

    def _read(self, rows: Ints, *names: str) -> DataProto:
        return DataProto(self._rows.batch.select(*names)[torch.as_tensor(rows)])

    def _write(self, rows: Ints, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            if name not in self._rows.batch:
                self._rows.batch[name] = value.new_zeros(len(self._rows), *value.shape[1:])
            self._rows.batch[name][torch.as_tensor(rows)] = value

    def _write_output(self, placement: Placement, output: DataProto) -> None:
        self._write(placement.rows[~placement.is_padding], output.batch[torch.as_tensor(~placement.is_padding)])
