"""EasyR1's worker with our actor, a teacher, and micro-batch sizes that follow the kept rows.

The modules that import EasyR1's actor are imported late, as in EasyR1 itself, because flash-attn needs a GPU.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import AutoConfig
from verl.protocol import DataProto
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.fsdp_utils import load_fsdp_model, load_fsdp_optimizer, offload_fsdp_model, offload_fsdp_optimizer
from verl.workers import fsdp_workers
from verl.workers.fsdp_workers import FSDPWorker

from orarl.integrations.easyr1 import patches
from orarl.models.loading import load_whole
from orarl.teachers.scoring import Teacher, TeacherSpec
from orarl.training.imitation.worker import StageWorker

# Workers get only the section `worker`, so the driver puts there its `TeacherSpec` and its `SpeedSettings`.
TEACHER_KEY, SPEED_KEY = "orarl_teacher", "orarl_speed"


class _WholeLoader:
    """Stands in for one of transformers' classes that load a model."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def from_pretrained(self, path: str, **options: Any) -> Any:
        return load_whole(self._loader, path, **options)


class _Colocated(Worker):
    """EasyR1 builds a worker's first base class without arguments, which `FSDPWorker` would not take."""


class OraRLWorker(_Colocated, FSDPWorker):
    _teacher: Teacher | None = None

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> None:
        from orarl.integrations.easyr1.actor import Actor
        from orarl.integrations.easyr1.shared_prompts import SharedPasses, SharingActor

        mesh = self.ulysses_device_mesh
        self._data_parallel_group = None if mesh is None else mesh["dp"].get_group()  # None stands for all ranks
        super().init_model()
        speed, shared = getattr(self.config, SPEED_KEY), None
        if speed.shared_prompt:
            shared = SharedPasses("actor", self.fsdp_module, self.config.actor, speed.self_check)
        self.actor = Actor(
            self.config,
            self.fsdp_module,
            self.optimizer,
            self._data_parallel_group,
            self._teacher,
            shared,
            self._process_multi_modal_inputs,
        )
        self._stage = StageWorker(
            self.actor,
            self._teacher,
            actor=self.fsdp_module,
            reference=self.ref_fsdp_module if self._has_ref else None,
            scheduler=self.lr_scheduler,
            training=self._loading_actor,
        )
        if self._has_ref and self._is_lora:
            patches.REFERENCE_ADAPTER.wrap(self.fsdp_module, disable_adapter=self._stage.as_reference)
        if speed.shared_prompt and self._has_ref:
            module = self.ref_fsdp_module  # With LoRA, this is the actor's own.
            self.ref_policy = SharingActor(self.config.ref, module)
            is_apart = module is not self.fsdp_module
            self.ref_policy.shared = (
                SharedPasses("reference", module, self.config.ref, speed.self_check) if is_apart else shared
            )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def set_micro_batch_sizes(self, for_update: int, for_pass: int) -> None:
        patches.MICRO_BATCH_SIZES.set(self.config.actor, micro_batch_size_per_device_for_update=for_update)
        for role in (self.config.actor, self.config.ref):
            patches.MICRO_BATCH_SIZES.set(role, micro_batch_size_per_device_for_experience=for_pass)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def call_stage(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._stage, method)(*args, **kwargs)

    @contextlib.contextmanager
    def _loading_actor(self) -> Iterator[None]:
        if self._use_param_offload:
            load_fsdp_model(self.fsdp_module)
        if self._use_optimizer_offload:
            load_fsdp_optimizer(self.optimizer)
        with self.ulysses_sharding_manager:
            yield
        if self._use_param_offload:
            offload_fsdp_model(self.fsdp_module)
        if self._use_optimizer_offload:
            offload_fsdp_optimizer(self.optimizer)

    def _build_rollout(self) -> None:
        """Build the teacher first, because vLLM measures the memory that is left."""
        if (spec := getattr(self.config, TEACHER_KEY, None)) is not None:
            self._teacher = self._build_teacher(spec)
        super()._build_rollout()

    def _build_teacher(self, spec: TeacherSpec) -> Any:
        from orarl.integrations.easyr1.teacher_model import FsdpTeacher

        student, ref = self.config.actor.model, self.config.ref
        model = replace(student, model_path=spec.path, enable_gradient_checkpointing=False, freeze_vision_tower=False)
        config = AutoConfig.from_pretrained(spec.path, trust_remote_code=model.trust_remote_code)
        fsdp = replace(ref.fsdp, enable_cpu_offload=spec.offload)
        loaders = {name: _WholeLoader(getattr(fsdp_workers, name)) for name in patches.WHOLE_TEACHER.members}
        with (
            patches.BUILD_TEACHER.during(self, model_config=config, ref_fsdp_module=None, _use_ref_param_offload=False),
            patches.WHOLE_TEACHER.during(fsdp_workers, **loaders),
        ):
            self._build_model_optimizer(model, fsdp, None, ref.padding_free, "ref")
            return FsdpTeacher(self.config, self.ref_fsdp_module, spec, self._data_parallel_group)

    def _process_multi_modal_inputs(self, data: DataProto) -> None:
        """Clear a cache of another size, because EasyR1 would raise on comparing its ids with the batch's."""
        if len(self._cache.get("uid", ())) != len(data):
            self._cache.clear()
        super()._process_multi_modal_inputs(data)
