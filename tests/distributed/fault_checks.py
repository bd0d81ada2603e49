"""Combinations that can crash, hang or give a wrong gradient. The matrix may miss them: each takes three settings."""

import functools
import inspect

from torch import nn
from verl.models.transformers import monkey_patch

from orarl.integrations.verl_plugin.worker.repairs import patch_one_model
from orarl.integrations.verl_plugin.worker.token_rows import SkippedPass
from tests.architectures import make_architecture, make_groups, policy_gradient
from tests.distributed.cells import Cell, assert_cell
from tests.distributed.working import ACTOR, record_gradients, start_worker, update
from tests.whole_batch import assert_same_gradient

FAULTS = {
    "a_teacher_of_the_student_s_class_leaves_its_attention_alone": Cell(
        family="qwen2_5_vl", teacher="opd", micro_batch="whole"
    ),
    "a_teacher_does_not_get_the_student_s_fused_kernels": Cell(family="qwen3_vl", teacher="opd", fused=True, kl=True),
    "the_reference_s_pass_may_come_first": Cell(engine="fsdp2", precision="bf16", lora="layers", kl=True),
    "an_adapter_trains_after_a_pass_that_kept_the_weights_whole": Cell(
        engine="fsdp2", lora="head", kl=True, tied=True, memory="whole_weights"
    ),
    "an_adapter_on_the_last_layer_is_called_alike_on_all_ranks": Cell(lora="head", micro_batch="whole"),
    "an_adapter_on_an_untied_last_layer_is_sharded": Cell(engine="fsdp2", lora="head", micro_batch="whole"),
    "qwen2_vl_takes_rows_and_demonstrations_without_media": Cell(family="qwen2_vl", demonstrations=True),
    "images_beside_videos_take_one_call_of_the_tower": Cell(family="qwen3_5", tied=True),
    "fused_kernels_train_an_untied_last_layer": Cell(engine="fsdp2", family="qwen3_vl", fused=True),
    "fused_kernels_may_return_flat_values": Cell(fused=True, sequence_ranks=2),
    "fused_kernels_give_way_to_an_adapter_on_the_last_layer": Cell(fused=True, lora="head"),
    "fused_kernels_give_way_to_capped_logits": Cell(fused=True, family="gemma2"),
    "packed_rows_stay_apart_in_qwen3_5": Cell(family="qwen3_5", teacher="opd", micro_batch="whole"),
    "rows_are_not_packed_for_other_recurrent_models": Cell(family="qwen3_next", micro_batch="whole"),
    "activation_offload_bears_a_frozen_tower": Cell(family="qwen3_vl", lora="layers", memory="offload"),
    "activation_offload_may_call_the_last_layer_again": Cell(engine="fsdp2", memory="offload", self_check=True),
}
globals().update({f"check_that_{name}": functools.partial(assert_cell, cell=cell) for name, cell in FAULTS.items()})


def check_no_class_keeps_a_patch_of_verl_s_for_any_family(rank):
    def classes(root=nn.Module):
        return [each for child in root.__subclasses__() for each in (child, *classes(child))]

    families = "llama", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
    for model in map(make_architecture, families):
        patch_one_model(model, ulysses_sp_size=2, use_fused_kernels=True, fused_kernels_backend="torch")
        assert model.forward.__module__.startswith("verl.")
    theirs = [cls for cls in classes() if cls.__module__.startswith("transformers.")]
    methods = [method for cls in theirs for method in vars(cls).values() if inspect.isfunction(method)]
    assert [method for method in methods if method.__module__.startswith(monkey_patch.__package__)] == []


def check_a_tower_that_we_freeze_bears_activation_offload_under_both_engines(rank):
    model = make_architecture("qwen3_vl")
    model.model.visual.requires_grad_(False)
    rows = make_groups(model)
    expected = policy_gradient(model, rows)
    for engine in ("fsdp", "fsdp2"):
        settings = f"{ACTOR}.strategy={engine}", f"{ACTOR}.freeze_vision_tower=true"
        worker, _ = start_worker(rank, model, *settings, "actor_rollout_ref.model.enable_activation_offload=true")
        gradients = record_gradients(worker)
        update(worker, rank, rows, skipped_pass=SkippedPass(None))
        assert_same_gradient(gradients.pop(), expected)
