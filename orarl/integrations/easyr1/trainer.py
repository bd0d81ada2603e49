"""OraRL and OPD in EasyR1's own `fit`. The methods stand in the order in which a step calls them.

The batch that `fit` hands from stage to stage stays the step's rollouts, so that its metrics are GRPO's. Its calls to
the workers come here, and go on with the rows that train.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from verl.protocol import DataProto
from verl.trainer import ray_trainer
from verl.trainer.core_algos import compute_grpo_outcome_advantage, compute_kl
from verl.utils import seqlen_balancing
from verl.utils.logger.logger import ConsoleLogger

from orarl.algorithm.groups import Floats, Ints
from orarl.config import SamplingSettings
from orarl.integrations.easyr1 import patches
from orarl.integrations.easyr1.config import Config
from orarl.integrations.easyr1.dataset import NUMBER
from orarl.integrations.easyr1.group_filter import COLUMN, GroupFilter
from orarl.integrations.easyr1.rows import as_rows
from orarl.integrations.easyr1.run_setup import Setup
from orarl.integrations.easyr1.stage_host import EasyR1Host
from orarl.models.passes.packing import TokenRow
from orarl.training.group_log import EASYR1_LOG, GroupLog, rewind_logs
from orarl.training.imitation.stage import FirstStage
from orarl.training.instructions import INSTRUCTIONS
from orarl.training.placement import Dealer, Placement, Split
from orarl.training.planning import split_into_updates
from orarl.training.post_selection import spread_over_tokens, token_sum
from orarl.training.rows import Prompt, RowKind, ScoredRows, unpad_row
from orarl.training.run import Pace, TrainingRun
from orarl.training.step import after_passes, before_passes

_GENERATIONS = "generations.log"
_TOKEN_COLUMNS = ["input_ids", "attention_mask", "position_ids", "responses", "response_mask"]


class Trainer(ray_trainer.RayPPOTrainer):
    config: Config
    actor_rollout_ref_wg: Any
    global_step: int
    training_steps: int
    _kl: Floats | None = None  # the passed rows' penalties, from the reference pass
    _rows: DataProto  # the rollouts and then the oracles, as `_step` numbers them

    def __init__(self, config: Config, **kwargs: Any) -> None:
        # The estimator that stands in for ours during the constructor's checks also takes any number of rollouts.
        takes_one = config.uses_oracles or not config.settings.objective.opd.task_weight
        known = "reinforce_plus_plus" if takes_one else config.algorithm.adv_estimator
        with patches.KNOWN_ESTIMATOR.during(config.algorithm, adv_estimator=known):
            super().__init__(config, **kwargs)
        self._setup = Setup(config, self.tokenizer, self.processor, self.train_dataloader.dataset, self.reward_fn)
        self._folder = Path(config.trainer.save_checkpoint_path)
        self._run = TrainingRun(
            settings=replace(config.settings, sampling=SamplingSettings()),  # All groups are of one size.
            demonstrations=self._setup.demonstrations,
            prompts_per_update=config.worker.actor.global_batch_size,
            folder=config.trainer.save_checkpoint_path,
            memory=self._setup.builder.memory,
            served=self._setup.builder.served,
            grpo=compute_grpo_outcome_advantage,
            uses_oracles=config.uses_oracles,
            has_kl_in_reward=config.has_kl_in_reward,
            max_penalty=self._setup.max_penalty,
            group_log=GroupLog(self._folder / EASYR1_LOG) if "file" in config.trainer.logger else None,
        )
        if 0 < config.settings.imitation.share < 1:  # RL then has the whole schedule of the learning rate.
            config.worker.actor.optim.training_steps -= config.settings.imitation.count_steps(self.training_steps)

    def fit(self) -> None:
        workers = self.actor_rollout_ref_wg
        self._compute_log_probs, self._compute_ref_log_probs = workers.compute_log_probs, workers.compute_ref_log_probs
        self._update_actor = workers.update_actor
        passes = {"compute_log_probs": self._old_pass, "compute_ref_log_probs": self._reference_pass}
        with (
            patches.WORKER_CALLS.during(workers, **passes, update_actor=self._train),
            patches.FILE_LOG.during(ray_trainer, Tracker=partial(self._open_tracker, ray_trainer.Tracker)),
            patches.ADVANTAGES.during(ray_trainer, compute_advantage=self._show_advantages),
        ):
            super().fit()
        if not self.config.trainer.val_only:
            self._stage.console.end()

    def _open_tracker(self, tracker: Callable[..., Any], **options: Any) -> Any:
        """Make EasyR1's tracker, but leave the file logs as they are. The logger opens them afresh for each line."""
        logs = [path for name in (EASYR1_LOG, _GENERATIONS) if (path := self._folder / name).exists()]
        aside = [path.replace(path.with_suffix(".kept")) for path in logs]
        try:
            opened = tracker(**options)
        finally:
            for kept, path in zip(aside, logs, strict=True):
                kept.replace(path)
        if self.config.settings.console.brief and not self.config.trainer.val_only:
            for console in (logger for logger in opened.loggers if isinstance(logger, ConsoleLogger)):
                patches.BRIEF_CONSOLE.set(console, log=lambda data, step: self._stage.console.show_step(data, step))
        return opened

    def _load_checkpoint(self) -> None:
        """Also run the first stage, with the first validation before it. `fit` has no later place for that."""
        super()._load_checkpoint()
        trainer, host = self.config.trainer, EasyR1Host(self, self._setup)
        self._stage = FirstStage(self._run, self._setup.builder, host)
        if self.global_step:
            self._stage.resume_step(Path(trainer.load_checkpoint_path or self._checkpoint_folder, "actor").absolute())
        if trainer.val_only:
            return
        if "file" in trainer.logger:
            last_kept = self._stage.find_last_step_kept(trainer.find_last_checkpoint)
            rewind_logs(self._folder / EASYR1_LOG, last_kept)
            if last_kept < 0:
                (self._folder / _GENERATIONS).write_text("")
        if self._stage.is_pending and trainer.val_before_train:
            host.log(self._validate())
            self.config.trainer.val_before_train = False
        if not self._stage.run(may_resume=trainer.find_last_checkpoint):
            self.training_steps = self.global_step
        host.hand_over_data()

    def _save_checkpoint(self) -> None:
        with self._stage.checkpoints.saving_step(self._checkpoint_folder / "actor"):
            super()._save_checkpoint()

    def _validate(self) -> dict[str, Any]:
        with self._run.clock.paused():
            return dict(super()._validate())

    @property
    def _checkpoint_folder(self) -> Path:
        return self._folder / f"global_step_{self.global_step}"

    def _make_batch_data(self, metrics: dict[str, Any]) -> DataProto:
        self._saved: dict[str, Prompt] = {}
        if self._run.memory.distillation_rate is not None:
            return self._sample_once(metrics)
        if not (self.config.algorithm.online_filtering and self.config.uses_oracles):
            return super()._make_batch_data(metrics)
        groups = GroupFilter(self.reward_fn, self.config, self._setup.read_prompts)
        with (
            patches.FILTER_SCORES.during(self, reward_fn=groups),
            patches.FILTER_KEY.during(self.config.algorithm, filter_key=COLUMN),
        ):
            batch = super()._make_batch_data(metrics)
        del metrics[f"reward/{COLUMN}"]
        self._saved = groups.saved
        metrics["orarl/groups_saved"] = float(len(groups.saved.keys() & set(batch.non_tensor_batch["uid"])))
        return batch

    def _sample_once(self, metrics: dict[str, Any]) -> DataProto:
        workers, generate = self.actor_rollout_ref_wg, self.actor_rollout_ref_wg.generate_sequences

        def generate_one(prompts: DataProto) -> DataProto:
            prompts.meta_info["n"] = 1  # as in validation
            return generate(prompts)

        with (
            patches.ONE_ROLLOUT.during(self.config.worker.rollout, n=1),
            patches.WORKER_CALLS.during(workers, generate_sequences=generate_one),
        ):
            return super()._make_batch_data(metrics)

    def _balance_batch(self, batch: DataProto, metrics: dict[str, Any], **_: Any) -> None:
        """Score, add the oracles and drop rows. This is the first call after vLLM has left the GPUs."""
        started, n = time.perf_counter(), len(batch) // self.config.data.rollout_batch_size
        is_scored = "token_level_scores" in batch.batch  # Online filtering has needed the scores already.
        scoring = None if is_scored else self.reward_fn.compute_reward.remote(batch)
        numbers = dict(zip(*(batch.non_tensor_batch[name][::n] for name in ("uid", NUMBER)), strict=True))
        unread = self._setup.read_prompts(number for uid, number in numbers.items() if uid not in self._saved)
        prompts = [self._saved.get(uid) or unread.pop(0) for uid in numbers]
        if scoring is not None:
            batch.batch["token_level_scores"], parts = ray.get(scoring)
            metrics |= {f"reward/{name}": float(np.nanmean(values)) for name, values in parts.items()}
        metrics["timing_s/reward"] = time.perf_counter() - started

        scored = np.array([number for number, prompt in enumerate(prompts) if prompt.oracle.score is not None], np.intp)
        oracles = [prompts[number].oracle for number in scored]
        siblings = batch.select(_TOKEN_COLUMNS, ["uid", "multi_modal_data"])[scored * n] if oracles else None
        has_score = batch.batch["token_level_scores"].sum(-1).isfinite().nonzero()[:, 0]
        if len(has_score) < len(batch):
            batch.reorder(has_score)
        self._rows = batch.select(_TOKEN_COLUMNS, ["uid", "multi_modal_data"])
        if siblings is not None:
            self._rows = DataProto.concat([self._rows, as_rows(siblings, oracles, self.tokenizer.pad_token_id)])
        lengths = self._rows.batch["attention_mask"].sum(-1).numpy()
        rows = ScoredRows(
            prompts,
            np.concatenate([has_score.numpy() // n, scored]),
            [RowKind.SAMPLED] * len(batch) + [RowKind.ORACLE] * len(scored),
            np.array([*batch.batch["token_level_scores"].sum(-1).tolist(), *(oracle.score for oracle in oracles)]),
            lengths,
            lengths - self._rows.batch["response_mask"].sum(-1).numpy(),
            self._read_tokens,
            [n] * len(prompts),
        )
        self._step = before_passes(self._run, self.global_step, rows, metrics)

    def _old_pass(self, batch: DataProto) -> DataProto:
        if self._setup.speed.skip_old_pass:  # the workers then get no such column, and use the update's own log-probs
            return DataProto.from_dict({"old_log_probs": torch.zeros(batch.batch["responses"].shape)})
        return self._pass("old_log_probs", self._compute_log_probs)

    def _reference_pass(self, batch: DataProto) -> DataProto:
        output = self._pass("ref_log_probs", self._compute_ref_log_probs)
        if self._step.plan is None:  # EasyR1 adapts the penalty's coefficient before it computes the advantages.
            passed = self._rows.batch[torch.as_tensor(self._step.passed)]
            kl = compute_kl(passed["old_log_probs"], passed["ref_log_probs"], self.config.algorithm.kl_penalty)
            self._kl = self.kl_ctrl.kl_coef * token_sum(kl, passed["response_mask"])
        return output

    def _show_advantages(self, batch: DataProto, **_: Any) -> DataProto:
        """Give EasyR1's metrics the advantage of every rollout before the selection."""
        self._update = after_passes(self._run, self._step, self._dealer, self._kl)
        columns, advantages = batch.batch, self._update.plan.advantages_before_selection[: len(batch)]
        columns["advantages"] = spread_over_tokens(advantages, columns["token_level_scores"], columns["response_mask"])
        columns["returns"] = columns["advantages"]
        return batch

    def _train(self, batch: DataProto) -> DataProto:
        update, columns = self._update, self._rows.batch
        # EasyR1's losses scale with the advantages.
        advantages = update.plan.advantage_of_row * update.instructions.objective.opd.task_weight
        columns["advantages"] = spread_over_tokens(advantages, torch.empty(0), columns["response_mask"])
        rows = self._placed(update.placement)
        rows.meta_info[INSTRUCTIONS] = update.instructions
        output = self._update_actor(rows)
        pace = self._stage.end_step(output.non_tensor_batch, Pace(self.training_steps, self.config.trainer.val_freq))
        self.training_steps, self.config.trainer.val_freq = pace
        return output

    def _pass(self, name: str, compute: Callable[[DataProto], DataProto]) -> DataProto:
        """Compute a column, in the update's own order where that is known, so that the workers decode media once."""
        step, values = self._step, torch.zeros(self._rows.batch["responses"].shape)
        updates = [step.passed] if step.plan is None else split_into_updates(self._run, step.screened, step.plan)
        placement = self._dealer.deal(step.screened.rows, updates)
        output = compute(self._placed(placement)).batch[name]
        values[placement.rows[~placement.is_padding]] = output[torch.as_tensor(~placement.is_padding)].float()
        self._rows.batch[name] = values
        return DataProto.from_dict({name: values[step.screened.rollouts()]})

    @property
    def _dealer(self) -> Dealer:
        split = Split(self.config.ranks, self.config.worker.actor.ulysses_size)
        return Dealer(seqlen_balancing, split, True, self._setup.speed.shared_prompt)

    def _placed(self, placement: Placement) -> DataProto:
        """Return the placed rows, and give the workers micro-batch sizes that divide them."""
        actor, data = self.config.worker.actor, self.config.data
        if not actor.dynamic_batching:  # with it, a micro-batch's size is only a budget of tokens
            split = Split(self.config.ranks)  # the GPUs of one rank gather its rows before they cut them
            self.actor_rollout_ref_wg.set_micro_batch_sizes(
                split.micro_batch(actor.micro_batch_size_per_device_for_update, placement.update_size),
                split.micro_batch(actor.micro_batch_size_per_device_for_experience, len(placement.rows)),
            )

        rows = self._rows[placement.rows]
        rows.batch["response_mask"][torch.as_tensor(placement.is_padding)] = 0
        rows.meta_info = {
            **{name: getattr(data, name) for name in ("min_pixels", "max_pixels", "video_fps")},
            "temperature": self.config.worker.rollout.temperature,
            "global_token_num": self._count_computed_tokens(placement.rows[~placement.is_padding]).tolist(),
        }
        return rows

    def _count_computed_tokens(self, numbers: Ints) -> Ints:
        """Count a shared prompt only in its group's first row, because EasyR1 makes `perf/mfu_actor` of these."""
        rows = self._step.screened.rows
        repeated = rows.prompt_lengths[numbers] * self._setup.speed.shared_prompt
        repeated[np.unique(rows.prompt_of_row[numbers], return_index=True)[1]] = 0
        return rows.lengths[numbers] - repeated

    def _read_tokens(self, numbers: Ints) -> list[TokenRow]:
        rows = self._rows.batch[torch.as_tensor(numbers)]
        return [unpad_row(row, len(row["input_ids"]) - len(row["responses"]), None) for row in rows]
