"""verl's training worker with our objective, whose gradient depends on neither padding, ranks nor micro-batches."""

import functools
from collections.abc import Callable, Sequence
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
from orarl.integrations.verl_plugin.startup.registered import clipped_ratio
from orarl.integrations.verl_plugin.worker import patches
from orarl.integrations.verl_plugin.worker.engine_runner import EngineBatch, EngineRunner
from orarl.integrations.verl_plugin.worker.fsdp_passes import FsdpPasses
from orarl.integrations.verl_plugin.worker.losses import LogitsLoss, UpdateLoss, VerlDistillation
from orarl.integrations.verl_plugin.worker.own_log_probs import OwnLogProbs
from orarl.integrations.verl_plugin.worker.repairs import repair_position_ids
from orarl.integrations.verl_plugin.worker.teacher import EngineTeacher, read_teacher_config
from orarl.integrations.verl_plugin.worker.token_rows import (
    COUNTED_TOKENS,
    ROW,
    SKIPPED_PASS,
    WHOLE_NAME,
    find_device,
    read_rows,
)
from orarl.losses.reductions import gather_objects
from orarl.models.passes.packing import TokenRow, find_firsts
from orarl.training.imitation.worker import StageWorker
from orarl.training.instructions import INSTRUCTIONS, Instructions
from orarl.training.rows import Row
from orarl.training.self_check import Verdict, check_paths
from orarl.training.worker_step import WorkerStep


def count_teraflops(counter: Any, rows: Sequence[TokenRow], speed: SpeedSettings) -> float:
    """Count what the fast paths really compute, for a true `perf/mfu`. verl counts every row whole.

    This covers a forward and a backward pass, by the formulas of `counter`, which is verl's for the model.
    """

    def count(lengths: list[int], media: Sequence[TokenRow] = ()) -> float:
        images = [int(size) for row in media for size in (row.media or {}).get("images_seqlens", ())]
        return float(counter.estimate_flops(lengths, 1.0, images_seqlens=images or None)[0])

    distinct, prompts, repeats = list(rows), list(rows), []
    if speed.shared_prompt:
        firsts = find_firsts(rows)
        distinct = [row for number, row in enumerate(rows) if firsts[number].response == number]
        prompts = [row for number, row in enumerate(rows) if firsts[number].prompt == number]
        repeats = [len(row.prompt) for n, row in enumerate(rows) if firsts[n].response == n != firsts[n].prompt]
    total = count([len(row.prompt) + len(row.response) for row in distinct], prompts) - count(repeats)
    if total and (speed.shared_prompt or speed.response_logits):  # verl counts 0 for a model that it does not know.
        text = counter.config.get_text_config()
        total -= 6e-12 * text.vocab_size * text.hidden_size * sum(len(row.prompt) for row in prompts)  # their logits
    return total


class Model(TrainingWorker):
    """The actor or the reference."""

    passes: FsdpPasses | None = None  # engines other than FSDP get no fast paths

    def __init__(self, config: Any, speed: SpeedSettings, actor_config: Any = None) -> None:
        super().__init__(config)
        if self.engine_config.strategy in switch.FSDP_ENGINES:
            self.passes = FsdpPasses(self.engine, speed, actor_config)

    def infer_batch(self, data: TensorDict) -> Any:
        data = repair_position_ids(pixels.restore(data))
        with patches.UPDATES.during(self, _postprocess_output=self._describer(data)):
            return super().infer_batch(data)

    def _describer(self, data: TensorDict) -> Callable[..., TensorDict]:
        """Return verl's function that describes this batch's pass, with the operations that are really computed."""
        stock = super()._postprocess_output
        if self.passes is None or not self.passes.reads_responses_only or self.flops_counter is None:
            return stock
        own = count_teraflops(self.flops_counter, read_rows(data), self.passes.speed)
        teraflops = sum(gather_objects(own, self.engine.get_data_parallel_group()))

        def describe(output: dict[str, Any], *, forward_only: bool, **options: Any) -> TensorDict:
            result = stock(output, forward_only=forward_only, **options)
            if "mfu" in (metrics := tensordict_utils.get(result, "metrics")):
                promised = options["delta_time"] * get_device_flops() * torch.distributed.get_world_size()
                metrics["mfu"] = teraflops / promised / (3 if forward_only else 1)
            return result

        return describe


class Actor(Model):
    """Follows verl's own loop over a step's updates, and tells a `WorkerStep` where that loop is."""

    teacher: EngineTeacher | None = None

    def __init__(self, config: Any, speed: SpeedSettings, actor_config: DictConfig) -> None:
        super().__init__(config, speed, actor_config)
        self._actor_config = omega_conf_to_dataclass(actor_config)

    @functools.cached_property
    def runner(self) -> EngineRunner:
        return EngineRunner(self.engine, self.engine.optimizer_step)

    def set_loss_fn(self, loss_fn: Callable[..., Any]) -> None:
        self._stock_loss = loss_fn

    def train_mini_batch(self, data: TensorDict) -> Any:
        """Make all updates of a step."""
        tensordict_utils.maybe_fix_3d_position_ids(repair_position_ids(data))  # verl does this too, but later
        pixels.restore(data)
        if COUNTED_TOKENS in data:
            data["loss_mask"] = data[COUNTED_TOKENS]
        data[ROW] = torch.arange(len(data))
        instructions: Instructions = tensordict_utils.pop(data, INSTRUCTIONS)
        skipped_pass, epochs = tensordict_utils.pop(data, SKIPPED_PASS), tensordict_utils.get(data, "epochs", 1)

        notes = instructions.notes_of(self.runner.dp_rank, len(data))
        rows = map(Row.from_host, notes, read_rows(data), data["response_mask"].unbind(), data["loss_mask"].unbind())
        step = WorkerStep(instructions, list(rows), self.runner, self.teacher)
        own = None if skipped_pass is None else OwnLogProbs(skipped_pass, self.engine, step.rows)
        with (
            step.guarding_drift(data["temperature"]),
            patches.UPDATES.during(self, train_batch=functools.partial(self._make_update, step, own, epochs)),
            patches.FINISH_UPDATE.during(self.engine, optimizer_step=functools.partial(self._finish_update, step)),
        ):
            output = super().train_mini_batch(data)
        if own is not None and not step.was_skipped:
            described = own.describe(self._actor_config, self.runner.group)
            step.metrics.update({WHOLE_NAME + name: value for name, value in described.items()})
        if output is not None:
            tensordict_utils.get(output, "metrics").update({name: [value] for name, value in step.metrics.items()})
        return output

    def _make_update(self, step: WorkerStep, own: OwnLogProbs | None, epochs: int, data: TensorDict) -> Any:
        rows = [step.rows[number] for number in data[ROW].tolist()]
        data[ROW] = torch.arange(len(rows))
        self._count_without_padding(data)
        if own is not None:
            own.begin_update(data, rows)
        settings = getattr(self._stock_loss, "keywords", {}).get("distillation_config")  # verl binds them to its loss.
        policy = UpdateLoss(
            self._stock_loss,
            self._actor_config,
            self.runner,
            task_weight=step.instructions.objective.opd.task_weight,
            own=own,
            # In this mode of Megatron the engine, and not a group of ranks, gathers the micro-batches' metrics.
            reduces_metrics=not getattr(self.engine_config, "dynamic_context_parallel", False),
            distillation=settings and VerlDistillation(self._actor_config, settings, rows, self.runner),
        )
        batch = EngineBatch(self.engine, data, rows, trains=True, policy=policy)
        terms = step.begin_update(batch, functools.partial(clipped_ratio, config=self._actor_config), epochs)
        describe = self._describer(data)

        def add_metrics(output: dict[str, Any], **options: Any) -> TensorDict:
            if not step.was_skipped:
                metrics = step.reduce_update_metrics() | policy.reduce_metrics()
                output["metrics"].update({name: [value] for name, value in metrics.items()})
            return describe(output, **options)

        with patches.UPDATES.during(
            self, loss_fn=LogitsLoss(terms, data, rows, policy), _postprocess_output=add_metrics
        ):
            return super().train_batch(data)

    def _count_without_padding(self, data: TensorDict) -> None:
        """Count the real rows, because verl would add the padding to those that its `seq-mean` modes divide by."""
        rows = zip(data["input_ids"].unbind(), data["loss_mask"].unbind(), strict=True)
        shares = gather_objects([len(tokens) for tokens, mask in rows if mask.any()], self.runner.group)
        lengths = [length for share in shares for length in share]
        tensordict_utils.assign_non_tensor(
            data, global_batch_size=len(lengths), global_token_num=NonTensorData(lengths)
        )

    def _finish_update(self, step: WorkerStep) -> float | None:
        """verl calls this in place of the engine's `optimizer_step`, after the pass over the kept rows."""
        if self.passes is not None and self.passes.computed_tokens is not None:
            tokens = gather_objects(self.passes.computed_tokens, self.runner.group)
            step.metrics["speed/computed_tokens"] += sum(tokens)
        return step.finish_update()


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
                model.passes.speed = verdicts[0].speed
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
