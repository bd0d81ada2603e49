"""verl's training worker with our objective, whose gradient depends on neither padding, ranks nor micro-batches."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from omegaconf import DictConfig
from tensordict import NonTensorData, TensorDict
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.flops_counter import get_device_flops
from verl.utils.memory_utils import aggressive_empty_cache
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from orarl.config import SpeedSettings
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout import pixels
from orarl.integrations.verl_plugin.startup.policy_loss import clipped_ratio
from orarl.integrations.verl_plugin.worker import patches
from orarl.integrations.verl_plugin.worker.batch_keys import COUNTED_TOKENS, SKIPPED_PASS, WHOLE_NAME
from orarl.integrations.verl_plugin.worker.engine_runner import EngineBatch, EngineRunner
from orarl.integrations.verl_plugin.worker.fsdp_passes import FsdpPasses
from orarl.integrations.verl_plugin.worker.logits_loss import LogitsLoss
from orarl.integrations.verl_plugin.worker.own_log_probs import OwnLogProbs
from orarl.integrations.verl_plugin.worker.teacher import EngineTeacher, read_teacher_config
from orarl.integrations.verl_plugin.worker.token_rows import ROW, find_device, read_rows
from orarl.integrations.verl_plugin.worker.update_loss import UpdateLoss
from orarl.integrations.verl_plugin.worker.utilization import count_teraflops
from orarl.integrations.verl_plugin.worker.verl_distillation import VerlDistillation
from orarl.integrations.verl_plugin.worker.vision import freeze_vision_tower, repair_position_ids
from orarl.losses.reductions import gather_objects
from orarl.models.passes.packing import TokenRow
from orarl.training.imitation.worker import StageWorker
from orarl.training.instructions import INSTRUCTIONS, Instructions
from orarl.training.rows import Row
from orarl.training.self_check import Verdict, check_paths
from orarl.training.worker_step import WorkerStep


class Model(TrainingWorker):
    """The actor or the reference."""

    passes: FsdpPasses | None = None  # engines other than FSDP get no fast paths

    def __init__(self, config: Any, speed: SpeedSettings, trains_entropy: bool = False) -> None:
        super().__init__(config)
        if self.engine_config.strategy in switch.FSDP_ENGINES:
            self.passes = FsdpPasses(self.engine, speed, trains_entropy)

    def infer_batch(self, data: TensorDict) -> Any:
        self._count_operations(data := repair_position_ids(pixels.restore(data)))
        return super().infer_batch(data)

    def _count_operations(self, data: TensorDict) -> None:
        self._teraflops = None
        if self.passes is not None and self.passes.saves_operations and self.flops_counter is not None:
            own = count_teraflops(self.flops_counter, read_rows(data), self.passes.speed)
            self._teraflops = sum(gather_objects(own, self.engine.get_data_parallel_group()))

    def _postprocess_output(self, output: dict[str, Any], *, forward_only: bool, **options: Any) -> TensorDict:
        result = super()._postprocess_output(output, forward_only=forward_only, **options)
        metrics = tensordict_utils.get(result, "metrics")
        if self._teraflops is not None and "mfu" in metrics:
            promised = options["delta_time"] * get_device_flops() * torch.distributed.get_world_size()
            metrics["mfu"] = self._teraflops / promised / (3 if forward_only else 1)
        return result


class Actor(Model):
    """Follows verl's own loop over a step's updates, and tells a `WorkerStep` where that loop is."""

    teacher: EngineTeacher | None = None
    loss_fn: LogitsLoss | None

    def __init__(self, config: Any, speed: SpeedSettings, actor_config: DictConfig) -> None:
        super().__init__(config, speed, trains_entropy=bool(actor_config.entropy_coeff))
        self._actor_config, self._optimizer_step = omega_conf_to_dataclass(actor_config), self.engine.optimizer_step
        patches.FINISH_UPDATE.set(self.engine, optimizer_step=self._finish_update)
        if actor_config.freeze_vision_tower:
            patches.FREEZE_VISION_TOWER.wrap(
                self.engine, _build_fsdp_module=lambda shard, model: shard(freeze_vision_tower(model))
            )

    @functools.cached_property
    def runner(self) -> EngineRunner:
        return EngineRunner(self.engine, self._optimizer_step)

    def set_loss_fn(self, loss_fn: Callable[..., Any]) -> None:
        self._stock_loss = loss_fn

    def train_mini_batch(self, data: TensorDict) -> Any:
        """Make all updates of a step."""
        tensordict_utils.maybe_fix_3d_position_ids(repair_position_ids(data))  # verl does this too, but later
        pixels.restore(data)
        if COUNTED_TOKENS in data:
            data["loss_mask"] = data[COUNTED_TOKENS]
        data[ROW] = torch.arange(len(data))
        self._instructions: Instructions = tensordict_utils.pop(data, INSTRUCTIONS)
        skipped_pass = tensordict_utils.pop(data, SKIPPED_PASS)
        self._epochs = tensordict_utils.get(data, "epochs", 1)

        notes = self._instructions.notes_of(self.runner.dp_rank, len(data))
        rows = map(Row.from_host, notes, read_rows(data), data["response_mask"].unbind(), data["loss_mask"].unbind())
        self._step = WorkerStep(self._instructions, list(rows), self.runner, self.teacher)
        self._own = None if skipped_pass is None else OwnLogProbs(skipped_pass, self.engine, self._step.rows)
        with self._step.guarding_drift(data["temperature"]):
            output = super().train_mini_batch(data)
        if self._own is not None and not self._step.was_skipped:
            described = self._own.describe(self._actor_config, self.runner.group)
            self._step.metrics.update({WHOLE_NAME + name: value for name, value in described.items()})
        if output is not None:
            metrics = tensordict_utils.get(output, "metrics")
            metrics.update({name: [value] for name, value in self._step.metrics.items()})
        del self._step, self._policy, self._own  # this frees the teacher's last layer before the sampler wakes
        self.loss_fn = None
        return output

    def train_batch(self, data: TensorDict) -> Any:
        """Make one update."""
        rows = [self._step.rows[number] for number in data[ROW].tolist()]
        data[ROW] = torch.arange(len(rows))
        self._count_without_padding(data)
        self._count_operations(data)
        if self._own is not None:
            self._own.begin_update(data, rows)
        settings = getattr(self._stock_loss, "keywords", {}).get("distillation_config")  # verl binds them to its loss.
        self._policy = UpdateLoss(
            self._stock_loss,
            self._actor_config,
            self.runner,
            task_weight=self._instructions.objective.opd.task_weight,
            own=self._own,
            # In this mode of Megatron the engine, and not a group of ranks, gathers the micro-batches' metrics.
            reduces_metrics=not getattr(self.engine_config, "dynamic_context_parallel", False),
            distillation=settings and VerlDistillation(self._actor_config, settings, rows, self.runner),
        )
        batch = EngineBatch(self.engine, data, rows, trains=True, policy=self._policy)
        terms = self._step.begin_update(
            batch, functools.partial(clipped_ratio, config=self._actor_config), self._epochs
        )
        self.loss_fn = LogitsLoss(terms, data, rows, self._policy)
        return super().train_batch(data)

    def _count_without_padding(self, data: TensorDict) -> None:
        """Count the real rows, because verl would add the padding to those that its `seq-mean` modes divide by."""
        rows = zip(data["input_ids"].unbind(), data["loss_mask"].unbind(), strict=True)
        shares = gather_objects([len(tokens) for tokens, mask in rows if mask.any()], self.runner.group)
        lengths = [length for share in shares for length in share]
        tensordict_utils.assign_non_tensor(
            data, global_batch_size=len(lengths), global_token_num=NonTensorData(lengths)
        )

    def _finish_update(self) -> float | None:
        """verl calls this in place of the engine's `optimizer_step`, after the pass over the kept rows."""
        if self.passes is not None and self.passes.computed_tokens is not None:
            tokens = gather_objects(self.passes.computed_tokens, self.runner.group)
            self._step.metrics["speed/computed_tokens"] += sum(tokens)
        return self._step.finish_update()

    def _postprocess_output(self, output: dict[str, Any], *, forward_only: bool, **kwargs: Any) -> TensorDict:
        if not forward_only and not self._step.was_skipped:
            metrics = self._step.reduce_update_metrics() | self._policy.reduce_metrics()
            output["metrics"].update({name: [value] for name, value in metrics.items()})
        return super()._postprocess_output(output, forward_only=forward_only, **kwargs)


class OraRLWorker(ActorRolloutRefWorker):
    def __init__(self, config: DictConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        if config.actor.policy_loss.loss_mode == switch.OPD_LOSS:
            config.actor.policy_loss.loss_mode = "vanilla"  # verl computes the PPO half, and our terms add OPD
        self._speed = SpeedSettings(**config[switch.SPEED_KEY])
        self.actor_worker_cls = functools.partial(Actor, speed=self._speed, actor_config=config.actor)
        self.ref_worker_cls = functools.partial(Model, speed=self._speed)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> None:
        super().init_model()
        if (settings := self.config.get(switch.TEACHER_KEY)) and self.actor is not None:
            config = read_teacher_config(settings.path, self.config.model)
            self.actor.teacher = EngineTeacher(
                config, self.actor.engine, settings.temperature, settings.offload, self._speed.shared_prompt
            )
            aggressive_empty_cache(force_sync=True)  # the sampler starts next, and measures the free memory
        if self.actor is not None and self.actor.passes is not None:
            self._stage = self._make_stage()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def check_fast_paths(self, rows: list[TokenRow]) -> list[Verdict]:
        """Turn off the paths that fail. The actor's verdict comes first, and holds for its copy, the reference."""
        pixels.restore_inputs([row.media for row in rows])
        passes, engine = self.actor.passes, self.actor.engine
        run = functools.partial(passes.try_out, rows=rows)  # A temperature below 1 would magnify rounding errors.
        verdicts = [check_paths("actor", run, passes.speed, engine._autocast_dtype, find_device())]
        for model in filter(None, (self.actor, self.ref)):
            if model.passes is not None:
                model.passes.switch(verdicts[0].speed)
        if self.actor.teacher is not None and (verdict := self.actor.teacher.check_sharing(rows)):
            verdicts.append(verdict)
        return verdicts

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def score_rows(self, rows: list[TokenRow], temperature: float) -> list[torch.Tensor]:
        """Return the actor's log-probs of a few responses. Every rank gets the same rows."""
        pixels.restore_inputs([row.media for row in rows])
        return list(self.actor.passes.try_out(self.actor.passes.speed, rows, temperature))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def call_stage(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._stage, method)(*args, **kwargs)

    def _make_stage(self) -> StageWorker:
        engine, reference = self.actor.engine, None if self.ref is None else self.ref.engine.module
        is_adapter = self.config.get(switch.KL_KEY) and reference is None  # verl builds none under LoRA.
        stage = StageWorker(
            self.actor.runner,
            self.actor.teacher,
            actor=engine.module,
            reference=engine.module if is_adapter else reference,
            scheduler=engine.lr_scheduler,
            training=engine.train_mode,
        )
        if is_adapter:
            patches.REFERENCE_ADAPTER.wrap(engine, disable_adapter=stage.as_reference)
        return stage
