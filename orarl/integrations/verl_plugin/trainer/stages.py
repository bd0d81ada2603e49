"""What our subclasses of verl's two trainers share. They themselves only move rows."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage, kl_penalty
from verl.utils import seqlen_balancing
from verl.utils.config import omega_conf_to_dataclass

from orarl.algorithm.groups import Ints
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.startup.batch_sizes import describe_step, split_of_role
from orarl.integrations.verl_plugin.startup.dataset_check import VerlPrompts
from orarl.integrations.verl_plugin.startup.fast_paths import choose_fast_paths
from orarl.integrations.verl_plugin.startup.model_needs import adjust_for_model
from orarl.integrations.verl_plugin.startup.overrides import adjust_config, adjust_for_objective, overridden
from orarl.integrations.verl_plugin.startup.preflight import check_config
from orarl.integrations.verl_plugin.startup.reward_manager import max_length_penalty
from orarl.integrations.verl_plugin.trainer.instruction_writer import OrderWriter
from orarl.integrations.verl_plugin.worker.instructions import ORDER, OWN_METRICS, WHOLE_NAME, SkippedPass
from orarl.integrations.verl_plugin.worker.ray_worker import OraRLWorker
from orarl.integrations.verl_plugin.worker.self_check import choose_rows
from orarl.models.passes.packing import TokenRow
from orarl.oracles.oracle import refuse_mostly_bad
from orarl.teachers.compatibility import log_findings
from orarl.training.group_log import GroupLog
from orarl.training.placement import Placement, SharedRows, Split, place_rows
from orarl.training.prompt_builder import SAMPLES_CHECKED
from orarl.training.step import Rows, Step, Steps

logger = logging.getLogger(__name__)

Metrics = dict[str, Any]
WorkerOptions = dict[str, Any]  # for one call to the workers

KL_FIELDS = ("old_log_probs", "ref_log_prob", "response_mask")


class OraRLStages:
    # verl's trainers have these.
    config: DictConfig
    tokenizer: Any
    train_dataset: Any
    role_worker_mapping: dict[Any, Any]
    actor_rollout_wg: Any
    ref_policy_wg: Any
    ref_in_actor: bool
    global_steps: int
    kl_ctrl_in_reward: Any

    _step: Step

    def _configure(self, config: DictConfig) -> None:
        self._settings = check_config(config)  # again, for launchers that do not call verl's validate_config
        grpo = partial(compute_grpo_outcome_advantage, norm_adv_by_std_in_grpo=config.algorithm.norm_adv_by_std_in_grpo)
        self._steps = Steps(
            self._settings,
            None if switch.uses_oracles(config) else grpo,
            config.actor_rollout_ref.actor.ppo_mini_batch_size,
            bool(config.algorithm.use_kl_in_reward),
            max_length_penalty(config),
        )
        self._group_log = _open_group_log(config.trainer)
        self._announced: set[str] = set()
        for change in (*adjust_config(config), *adjust_for_objective(config, self._settings.objective)):
            self._announce(f"using {change}")

    def _check_data(self) -> None:
        """Check the teacher, the demonstrations and the first oracles, before any weights load."""
        model = omega_conf_to_dataclass(self.config.actor_rollout_ref.model)
        self._orders = OrderWriter(self.config, self._settings.objective, model)
        log_findings(self._orders.findings)
        for change in adjust_for_model(self.config, model.hf_config):
            self._announce(f"using {change}")
        paths = choose_fast_paths(self.config, self._settings, model.hf_config, self._orders.teacher_config)
        self._speed, self._is_checked = paths.active, False
        self._announce(describe_step(self.config, self._settings.method, self._speed.shared_prompt))
        self._announce(paths.line)
        self._builder = VerlPrompts(self.config, self._settings, model, self._orders.teacher_prompts)
        self._builder.check(self.train_dataset)
        if switch.uses_oracles(self.config) and not self.config.trainer.val_only:
            count = min(self.config.data.train_batch_size, SAMPLES_CHECKED)
            prompts = self._builder.score_first_oracles(self.train_dataset, count)
            refuse_mostly_bad([prompt.oracle for prompt in prompts])

    def _use_our_worker(self) -> None:
        for role in self.role_worker_mapping:
            if "actor" in str(role):
                self.role_worker_mapping[role] = ray.remote(OraRLWorker)

    def _warm_up(self) -> None:
        """Train a new run on the demonstrations alone. Call this while the sampler sleeps, before it gets weights."""
        self._warm_up_metrics: Metrics = {}
        steps = (
            0 if self.global_steps or self.config.trainer.val_only else self._settings.objective.offline.warmup_steps
        )
        for number in range(steps):
            order = self._orders.for_warm_up(number)
            if not number:  # the first step checks again, on rows that may have media
                example = order.examples[0][0]
                row = TokenRow(torch.tensor(example.prompt).long(), torch.tensor(example.response).long())
                self._check_fast_paths([row], self._warm_up_metrics)
            metrics = self.actor_rollout_wg.warm_up(order, number)[0]
            figures = " ".join(f"{name}={value:.4g}" for name, value in metrics.items())
            logger.info("orarl: warm-up step %d of %d: %s", number + 1, steps, figures or "skipped")
            if "offline/nll" in metrics:
                self._warm_up_metrics.setdefault("offline/warmup_nll_first", metrics["offline/nll"])
                self._warm_up_metrics["offline/warmup_nll_last"] = metrics["offline/nll"]

    def _begin_step(self, rows: Rows, prompt_lengths: Ints, metrics: Metrics) -> None:
        if not self._is_checked:
            metrics.update(self._warm_up_metrics)
            longest = np.flatnonzero(rows.prompt_of_row == rows.prompt_of_row[prompt_lengths.argmax()])
            self._check_fast_paths(map(self._read_token_row, longest.tolist()), metrics)
            self._is_checked = True
        self._shared_rows = SharedRows(rows.prompt_of_row, prompt_lengths) if self._speed.shared_prompt else None
        self._step = self._steps.begin(self.global_steps, rows, metrics)

    def _check_fast_paths(self, group: Iterable[TokenRow], metrics: Metrics) -> None:
        """Call this before any other pass, so that a faulty path has given no result."""
        if not (self._speed.self_check and self._speed.paths):
            return
        start = time.perf_counter()
        verdicts = self.actor_rollout_wg.check_fast_paths(choose_rows(list(group)))[0]
        self._speed = verdicts[0].speed
        for verdict in verdicts:
            verdict.log()
        name = "speed/self_check_error"
        metrics[name] = max(metrics.get(name, 0.0), *(verdict.error for verdict in verdicts))
        metrics["speed/self_check_seconds"] = time.perf_counter() - start

    def _plan_with_kl(self, passed: Mapping[str, Tensor]) -> None:
        """`passed` holds `KL_FIELDS` of the passed rows."""
        old, reference, mask = (passed[name] for name in KL_FIELDS)
        kl = kl_penalty(old, reference, self.config.algorithm.kl_penalty)
        self._step.plan_with_kl(kl, mask, self.kl_ctrl_in_reward.value)

    @property
    def _bypasses_old_pass(self) -> bool:
        return bool(OmegaConf.select(self.config, "algorithm.rollout_correction.bypass_mode"))

    def _place_old_pass(self, rows: Ints) -> tuple[Placement, WorkerOptions]:
        return self._place([rows], self._actor, "rollout.log_prob_micro_batch_size_per_gpu")

    def _place_reference_pass(self) -> tuple[Placement, WorkerOptions]:
        role = "rollout" if self.ref_in_actor else "ref"
        return self._place([self._step.passed], self._reference, f"{role}.log_prob_micro_batch_size_per_gpu")

    def _place_updates(self) -> tuple[Placement, WorkerOptions] | None:
        """None if no row is left to train on, which only `advantages=sft` allows."""
        if self._group_log is not None:
            self._step.log_group(self._group_log, self.global_steps, self._decode_responses)
        if not (updates := self._step.updates()):
            logger.warning("orarl: step %d has no usable oracle, so it makes no update.", self.global_steps)
            return None
        placement, options = self._place(updates, self._actor, "actor.ppo_micro_batch_size_per_gpu")
        self._step.metrics.update(placement.metrics, **{"orarl/padding_rows": float(placement.is_padding.sum())})
        of_row = self._step.notes()
        notes = [
            None if is_padding else of_row[row]
            for row, is_padding in zip(placement.rows, placement.is_padding, strict=True)
        ]
        order, metrics = self._orders.for_step(self.global_steps, notes, len(updates))
        self._step.metrics.update(metrics)
        if self._speed.skip_old_pass:
            correction: Any = self.config.algorithm.get("rollout_correction")
            order = replace(order, skipped_pass=SkippedPass(None if correction is None else dict(correction)))
        return placement, {**options, ORDER: order}

    def _decode_responses(self, numbers: Ints) -> list[str]:
        return list(self.tokenizer.batch_decode(self._read_responses(numbers), skip_special_tokens=True))

    def _read_responses(self, numbers: Ints) -> list[list[int]]:
        raise NotImplementedError

    def _read_token_row(self, number: int) -> TokenRow:
        raise NotImplementedError

    @staticmethod
    def _name_own_metrics(metrics: Metrics) -> None:
        for name in [name for name in metrics if name.removeprefix("actor/").startswith((*OWN_METRICS, WHOLE_NAME))]:
            metrics[name.removeprefix("actor/").removeprefix(WHOLE_NAME)] = metrics.pop(name)

    def _updates_of(self, placement: Placement) -> contextlib.AbstractContextManager[None]:
        """verl takes the product of these two settings as the rows in one update."""
        sizes = {"actor.ppo_mini_batch_size": placement.update_size, "rollout.n": 1}
        return overridden(self.config.actor_rollout_ref, sizes)

    def _place(self, updates: Sequence[Ints], split: Split, size_key: str) -> tuple[Placement, WorkerOptions]:
        placement = place_rows(
            seqlen_balancing, updates, self._step.lengths, split, self.config.trainer.balance_batch, self._shared_rows
        )
        limit = OmegaConf.select(self.config.actor_rollout_ref, size_key)
        if limit is None or self._speed.shared_prompt:  # its micro-batches need not be of one size
            return placement, {}
        size = split.micro_batch(limit, placement.update_size)  # dynamic batching does not read it
        if size != limit:
            self._announce(f"actor_rollout_ref.{size_key}={limit} does not divide the kept rows; using {size}.")
        return placement, {"micro_batch_size_per_gpu": size}

    @cached_property  # asking for the ranks is a call to every worker
    def _actor(self) -> Split:
        ranks = max(self.actor_rollout_wg._query_dispatch_info("actor")) + 1
        return split_of_role(self.config.actor_rollout_ref.actor, ranks)

    @cached_property
    def _reference(self) -> Split:
        if self.ref_in_actor:
            return self._actor
        return split_of_role(self.config.actor_rollout_ref.ref, max(self.ref_policy_wg._query_dispatch_info("ref")) + 1)

    def _announce(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            logger.info("orarl: %s", message)


def _open_group_log(trainer: DictConfig) -> GroupLog | None:
    """Beside the file that verl's `FileLogger` will choose."""
    if "file" not in trainer.logger:
        return None
    root = Path(os.environ.get("VERL_FILE_LOGGER_ROOT", ".")).expanduser()
    default = root / str(trainer.project_name) / f"{trainer.experiment_name}.jsonl"
    return GroupLog(Path(os.environ.get("VERL_FILE_LOGGER_PATH", default)))
