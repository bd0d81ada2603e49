"""verl's training worker, with a loss and metrics that depend on neither padding, ranks nor micro-batches."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from omegaconf import DictConfig
from tensordict import NonTensorData, TensorDict
from verl.utils import tensordict_utils
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from orarl.integrations.verl_plugin.update_loss import UpdateLoss
from orarl.integrations.verl_plugin.vision import freeze_vision_tower, repair_position_ids

# The tokens that `token-mean` divides by. V1 counts those that rollout correction rejects; this column makes
# RayPPOTrainer do the same.
COUNTED_TOKENS = "orarl_counted_tokens"


class Model(TrainingWorker):
    """The actor or the reference."""

    def infer_batch(self, data: TensorDict) -> Any:
        return super().infer_batch(repair_position_ids(data))

    def train_mini_batch(self, data: TensorDict) -> Any:
        return super().train_mini_batch(repair_position_ids(data))


class Actor(Model):
    loss_fn: UpdateLoss

    def __init__(self, config: Any, actor_config: DictConfig) -> None:
        super().__init__(config)
        self._loss_mode = actor_config.policy_loss.loss_mode
        if actor_config.freeze_vision_tower:
            shard = self.engine._build_fsdp_module  # runs after LoRA has added its adapters
            self.engine._build_fsdp_module = lambda model: shard(freeze_vision_tower(model))

    def set_loss_fn(self, loss_fn: Callable[..., Any]) -> None:
        # In this mode of Megatron the engine, and not a group of ranks, gathers the micro-batches' metrics.
        engine_gathers = getattr(self.engine_config, "dynamic_context_parallel", False)
        super().set_loss_fn(UpdateLoss(loss_fn, self._loss_mode, reduces_metrics=not engine_gathers))

    def train_batch(self, data: TensorDict) -> Any:
        """One update. verl would count its padding among the rows that the `seq-mean` modes divide by."""
        if COUNTED_TOKENS in data:
            data["loss_mask"] = data[COUNTED_TOKENS]
        rows = zip(data["input_ids"].unbind(), data["loss_mask"].unbind(), strict=True)
        group = self.engine.get_data_parallel_group()
        shares: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(shares, [len(tokens) for tokens, mask in rows if mask.any()], group)
        lengths = [length for share in shares for length in share]
        tensordict_utils.assign_non_tensor(
            data, global_batch_size=len(lengths), global_token_num=NonTensorData(lengths)
        )
        self.loss_fn.begin_update()
        return super().train_batch(data)

    def _postprocess_output(self, output: dict[str, Any], *, forward_only: bool, **kwargs: Any) -> TensorDict:
        if not forward_only:
            metrics = self.loss_fn.reduce_metrics(self.engine.get_data_parallel_group(), self.device_name)
            output["metrics"].update({name: [value] for name, value in metrics.items()})
        return super()._postprocess_output(output, forward_only=forward_only, **kwargs)


class OraRLWorker(ActorRolloutRefWorker):
    ref_worker_cls = Model

    def __init__(self, config: DictConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.actor_worker_cls = functools.partial(Actor, actor_config=config.actor)
