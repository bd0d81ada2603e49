"""EasyR1's worker, with batch sizes that follow the kept rows, and with a teacher beside the reference."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from verl.protocol import DataProto
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.fsdp_workers import FSDPWorker

from orarl.integrations.easyr1.teacher import TeacherOrder
from orarl.integrations.patching import replaced

TEACHER_KEY = "orarl_teacher"  # workers get only the section `worker`, so the trainer puts its `TeacherOrder` there


class _Colocated(Worker):
    """EasyR1 builds a worker's first base class without arguments, which `FSDPWorker` would not take."""


class OraRLWorker(_Colocated, FSDPWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> None:
        from orarl.integrations.easyr1.actor import Actor  # EasyR1 too imports its own late, for flash-attn needs a GPU

        super().init_model()
        self.actor = Actor(self.config.actor, self.fsdp_module, self.optimizer)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def set_sizes(self, update: int, update_micro_batch: int, pass_micro_batch: int) -> None:
        """In rows of one rank."""
        actor = self.config.actor
        actor.global_batch_size_per_device, actor.micro_batch_size_per_device_for_update = update, update_micro_batch
        for role in (actor, self.config.ref):
            role.micro_batch_size_per_device_for_experience = pass_micro_batch

    @register(dispatch_mode=Dispatch.DP_COMPUTE_PROTO)
    def compute_teacher_log_probs(self, data: DataProto) -> DataProto:
        """The reference's pass, with the teacher in its place."""
        roles = {"ref_policy": self._teacher, "ref_fsdp_module": self._teacher.actor_module, "_has_ref": True}
        with (
            replaced(self, **roles, _is_lora=False, _use_ref_param_offload=False),
            replaced(self.config.rollout, temperature=getattr(self.config, TEACHER_KEY).temperature),
        ):
            return self.compute_ref_log_probs(data)

    def _build_rollout(self) -> None:
        """The teacher comes first, since vLLM measures the memory that is left."""
        if (order := getattr(self.config, TEACHER_KEY, None)) is not None:
            self._teacher = self._build_teacher(order)
        super()._build_rollout()

    def _build_teacher(self, order: TeacherOrder) -> Any:
        from verl.workers.actor.dp_actor import DataParallelPPOActor

        student, ref = self.config.actor.model, self.config.ref
        model = replace(student, model_path=order.path, enable_gradient_checkpointing=False, freeze_vision_tower=False)
        config = AutoConfig.from_pretrained(order.path, trust_remote_code=model.trust_remote_code)
        fsdp = replace(ref.fsdp, enable_cpu_offload=order.offload)
        with replaced(self, model_config=config, ref_fsdp_module=None, _use_ref_param_offload=False):
            self._build_model_optimizer(model, fsdp, None, ref.padding_free, "ref")
            teacher = DataParallelPPOActor(ref, self.ref_fsdp_module)

        read = teacher.log_probs_from_logits
        unshared = torch.tensor(sorted(set(range(config.get_text_config().vocab_size)) - set(order.columns))).long()

        def read_shared(logits: Tensor, labels: Tensor) -> Tensor:
            """Over the tokens that the student has."""
            return read(logits.index_fill_(-1, unshared.to(logits.device), torch.finfo(logits.dtype).min), labels)

        teacher.log_probs_from_logits = read_shared
        return teacher

    def _process_multi_modal_inputs(self, data: DataProto) -> None:
        """EasyR1 compares a batch's ids with its last batch's, which raises if their numbers differ."""
        if len(self._cache.get("uid", ())) != len(data):
            self._cache.clear()
        super()._process_multi_modal_inputs(data)
