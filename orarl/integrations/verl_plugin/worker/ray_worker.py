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
from verl.utils.memory_utils import aggressive_empty_cache
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from orarl.config import SpeedSettings
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout import pixels
from orarl.integrations.verl_plugin.worker.fsdp_passes import FsdpPasses
from orarl.integrations.verl_plugin.worker.guards import NonFiniteGuard
from orarl.integrations.verl_plugin.worker.instructions import ORDER, Order
from orarl.integrations.verl_plugin.worker.self_check import Verdict, check_paths
from orarl.integrations.verl_plugin.worker.teacher import Teacher
from orarl.integrations.verl_plugin.worker.teacher_model import read_teacher_config
from orarl.integrations.verl_plugin.worker.terms import Terms
from orarl.integrations.verl_plugin.worker.token_rows import ROW, read_rows
from orarl.integrations.verl_plugin.worker.update_loss import UpdateLoss
from orarl.integrations.verl_plugin.worker.vision import freeze_vision_tower, repair_position_ids
from orarl.integrations.verl_plugin.worker.worker_step import WorkerStep
from orarl.losses.reductions import gather_objects
from orarl.models.passes.packing import TokenRow

# The tokens that `token-mean` divides by. V1 counts those that rollout correction rejects; this column makes
# RayPPOTrainer do the same.
COUNTED_TOKENS = "orarl_counted_tokens"


class Model(TrainingWorker):
    """The actor or the reference."""

    passes: FsdpPasses | None = None  # other engines stay as they are

    def __init__(self, config: Any, speed: SpeedSettings, trains_entropy: bool = False) -> None:
        super().__init__(config)
        if self.engine_config.strategy in switch.FSDP_ENGINES:
            self.passes = FsdpPasses(self.engine, speed, trains_entropy)

    def infer_batch(self, data: TensorDict) -> Any:
        return super().infer_batch(repair_position_ids(pixels.restore(data)))


class Actor(Model):
    teacher: Teacher | None = None
    loss_fn: Terms | None
    _step: WorkerStep
    _update: int  # its number in the step
    _passes: list[Terms]  # of that update
    _computed_tokens: int | None  # in its pass of the rollouts, on this rank

    def __init__(self, config: Any, speed: SpeedSettings, actor_config: DictConfig) -> None:
        super().__init__(config, speed, trains_entropy=bool(actor_config.entropy_coeff))
        self._actor_config, self._guard = omega_conf_to_dataclass(actor_config), NonFiniteGuard(self.engine)
        self.optimizer_step, self.engine.optimizer_step = self.engine.optimizer_step, self._finish_update
        if actor_config.freeze_vision_tower:
            shard = self.engine._build_fsdp_module  # runs after LoRA has added its adapters
            self.engine._build_fsdp_module = lambda model: shard(freeze_vision_tower(model))

    def set_loss_fn(self, loss_fn: Callable[..., Any]) -> None:
        # In this mode of Megatron the engine, and not a group of ranks, gathers the micro-batches' metrics.
        engine_gathers = getattr(self.engine_config, "dynamic_context_parallel", False)
        self._policy = UpdateLoss(loss_fn, self._actor_config.policy_loss.loss_mode, reduces_metrics=not engine_gathers)

    def train_mini_batch(self, data: TensorDict) -> Any:
        """All updates of a step."""
        tensordict_utils.maybe_fix_3d_position_ids(repair_position_ids(data))  # verl does this too, but later
        pixels.restore(data)
        order = tensordict_utils.pop(data, ORDER)
        data[ROW] = torch.arange(len(data))
        self._uses_ratio = len(order.examples) * tensordict_utils.get(data, "epochs", 1) > 1
        self._step, self._update = WorkerStep(order, read_rows(data), self.engine, self.teacher), 0
        drift = self._step.begin_drift(data["temperature"])
        output = super().train_mini_batch(data)
        if drift is not None:
            self._step.end_drift(drift)
        if output is not None:
            metrics = self._step.metrics | {"guards/skipped_updates": self._guard.skipped}
            tensordict_utils.get(output, "metrics").update({name: [value] for name, value in metrics.items()})
        del self._step, self._passes
        self.loss_fn = None  # with it goes the teacher's last layer, before the sampler wakes
        return output

    def train_batch(self, data: TensorDict) -> Any:
        """One update. verl would count its padding among the rows that the `seq-mean` modes divide by."""
        if COUNTED_TOKENS in data:
            data["loss_mask"] = data[COUNTED_TOKENS]
        rows = zip(data["input_ids"].unbind(), data["loss_mask"].unbind(), strict=True)
        group = self.engine.get_data_parallel_group()
        shares = gather_objects([len(tokens) for tokens, mask in rows if mask.any()], group)
        lengths = [length for share in shares for length in share]
        tensordict_utils.assign_non_tensor(
            data, global_batch_size=len(lengths), global_token_num=NonTensorData(lengths)
        )
        self._policy.begin_update()
        self.loss_fn = terms = self._step.rollout_terms(data, self._policy, self._actor_config, self._uses_ratio)
        self._passes = [terms]
        output = super().train_batch(data)
        if self._computed_tokens is not None:
            self._step.metrics["speed/computed_tokens"] += sum(gather_objects(self._computed_tokens, group))
        self._update += 1
        return output

    def warm_up(self, order: Order, number: int) -> dict[str, float]:
        """One update on demonstrations alone, at the full learning rate: the schedule is for RL, and may start at 0."""
        teacher = self.teacher if order.objective.offline.preferred_weight else None
        self._step, self._update, self._passes = WorkerStep(order, [], self.engine, teacher), number, []
        groups = self.engine.optimizer.param_groups
        scheduled = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["initial_lr"]
        with self.engine.train_mode():
            self.engine.optimizer_zero_grad()
            self._finish_update()
        for group, rate in zip(groups, scheduled, strict=True):
            group["lr"] = rate
        return self._reduce_metrics()

    def _finish_update(self) -> float:
        """Stands in for the engine's `optimizer_step`: adds the demonstrations' gradient, and guards the step."""
        self._computed_tokens = self.passes.computed_tokens if self.passes else None  # before any other pass
        if (offline := self._step.offline_terms(self._update)) is not None:
            self.engine.forward_backward_batch(offline.data, offline)
            self._passes.append(offline)
        skipped = self._guard.skipped
        norm = self._guard.step(self.optimizer_step, self._passes, self._step.order, self._update)
        if self._guard.skipped > skipped:
            self._passes = []  # its metrics would turn the step's into NaN
        return norm

    def _postprocess_output(self, output: dict[str, Any], *, forward_only: bool, **kwargs: Any) -> TensorDict:
        if not forward_only:
            output["metrics"].update({name: [value] for name, value in self._reduce_metrics().items()})
        return super()._postprocess_output(output, forward_only=forward_only, **kwargs)

    def _reduce_metrics(self) -> dict[str, float]:
        return {name: value for terms in self._passes for name, value in terms.reduce_metrics().items()}


class OraRLWorker(ActorRolloutRefWorker):
    def __init__(self, config: DictConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        if config.actor.policy_loss.loss_mode == switch.OPD_LOSS:
            config.actor.policy_loss.loss_mode = "vanilla"  # its PPO half; `RolloutTerms` calls it for the other
        self._speed = SpeedSettings(**config[switch.SPEED_KEY])
        self.actor_worker_cls = functools.partial(Actor, speed=self._speed, actor_config=config.actor)
        self.ref_worker_cls = functools.partial(Model, speed=self._speed)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> None:
        super().init_model()
        if (settings := self.config.get(switch.TEACHER_KEY)) and self.actor is not None:
            config = read_teacher_config(settings.path, self.config.model)
            self.actor.teacher = Teacher(
                config, self.actor.engine, settings.temperature, settings.offload, self._speed.shared_prompt
            )
            aggressive_empty_cache(force_sync=True)  # the sampler starts next, and measures the free memory

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def check_fast_paths(self, rows: list[TokenRow]) -> list[Verdict]:
        """Turns off any that fail. The actor's verdict comes first, and holds for the reference, which is its copy."""
        pixels.restore_inputs([row.media for row in rows])
        passes, engine = self.actor.passes, self.actor.engine
        run = functools.partial(passes.try_out, rows=rows)
        verdicts = [check_paths("actor", run, passes.speed, engine._autocast_dtype)]
        for model in filter(None, (self.actor, self.ref)):
            if model.passes is not None:
                model.passes.switch(verdicts[0].speed)
        if self.actor.teacher is not None and (verdict := self.actor.teacher.check_sharing(rows)):
            verdicts.append(verdict)
        return verdicts

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def warm_up(self, order: Order, number: int) -> dict[str, float]:
        return self.actor.warm_up(order, number)
