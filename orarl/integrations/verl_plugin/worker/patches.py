"""The index of the patches that our worker makes, to its own engines and models or while one of them runs."""

from dataclasses import replace

from orarl.integrations.patching import Patch

_ENGINE_MODULE = "verl.workers.engine.fsdp.transformer_impl"
_ENGINE = f"{_ENGINE_MODULE}:FSDPEngineWithLMHead"
_OFFLOAD = "verl.utils.activation_offload"
_TORCH_MODULE = "torch.nn:Module"

# The objective and the guards

FINISH_UPDATE = Patch(
    target="verl.workers.engine.base:BaseEngine",
    members=("optimizer_step",),
    reason="The demonstrations' gradient and the guards belong between an update's backward pass and its step.",
    remove_when="The engine calls a hook before it steps.",
)
WATCH_EMBEDDINGS = Patch(
    target=_TORCH_MODULE,
    members=("forward",),
    reason="A row's own gradient shows at the input embeddings, where a guard looks for values that are not finite.",
    remove_when="The engine can report the gradient of one micro-batch before the ranks sum it.",
)
UPDATES = Patch(
    target="verl.workers.engine_workers:TrainingWorker",
    members=("train_batch", "loss_fn", "_postprocess_output"),
    reason="verl's loop over a step's updates gives these no argument through which they could learn of the step.",
    remove_when="The loop takes a callback for each update.",
)

REFERENCE_ADAPTER = Patch(
    target=_ENGINE,
    members=("disable_adapter",),
    reason="Under LoRA the reference is the actor without its adapter. It must have the imitated one instead.",
    remove_when="The reference can be an adapter of its own.",
)

# The teacher

TEACHER_OFFLOAD = Patch(
    target="verl.workers.config:FSDPEngineConfig",
    members=("forward_only",),
    reason="While the engine shards its model, this setting alone decides whether the shards stay on the CPU.",
    remove_when="The engine has a setting for the offload of a model that does not train.",
)
TEACHER_HIDDEN_STATES = Patch(
    target=_TORCH_MODULE,
    members=("forward",),
    reason="The terms read the input of the teacher's last layer, because all of its logits would not fit in memory.",
    remove_when="The engine can return hidden states.",
)

# The fast paths

PASSES = Patch(
    target=_ENGINE,
    members=(
        *("_build_module", "_build_fsdp_module", "forward_backward_batch", "forward_step"),
        *("prepare_model_inputs", "prepare_model_outputs", "use_remove_padding"),
    ),
    reason="verl computes a prompt once for each of its rows, and logits at every position. It reads no "
    "`freeze_vision_tower`, and calls a sharded tower once for images and once for videos, where ranks with other "
    "media would wait for ever. For a teacher, it rounds the rotary frequencies and returns only log-probs.",
    remove_when="The engine shares a group's prompt, and computes logits for the responses alone.",
)
WHOLE_GROUPS = Patch(
    target=_ENGINE_MODULE,
    members=("prepare_micro_batches",),
    reason="It counts a group's prompt once for each row, and puts the rows of a group in different micro-batches.",
    remove_when="It is a method of the engine.",
)
# verl's fused kernels never call the last layer, so the responses' positions are picked at the last norm.
RESPONSE_STATES = replace(PASSES, target=_TORCH_MODULE, members=("forward",))

# Repairs

ONE_MODEL_AT_A_TIME = Patch(
    target=_ENGINE_MODULE,
    members=("apply_monkey_patch",),
    reason="It changes classes, and with them every other model of those classes in the worker.",
    remove_when="It changes only the model that it is given.",
)
HEAD_WITH_THE_ROOT = Patch(
    target="verl.utils.fsdp_utils",
    members=("_select_fsdp2_wrap_targets",),
    reason="It shards an untied last layer on its own. Fused kernels never call that layer, so they fail on its shard "
    "or, for Qwen3-VL, give it one rank's gradient. With an adapter, the layer cannot be wrapped at all.",
    remove_when="verl leaves the layer out in those cases.",
)
ADAPTER_STAYS_TRAINABLE = Patch(
    target=_ENGINE,
    members=("disable_adapter",),
    reason="FSDP2 notes which weights train at the first pass. That may be the reference's pass, in which none does.",
    remove_when="verl initialises FSDP2 before it disables an adapter.",
)
FIND_OFFLOAD_HANDLER = Patch(
    target=_OFFLOAD,
    members=("get_activation_offload_context",),
    reason="The handler of activation offload counts layers up in the forward pass and down in the backward pass. That "
    "pass does not reach a frozen vision tower, and the self-check has none, so the next micro-batch would fail.",
    remove_when="Each forward pass resets the handler.",
)
# The handler's own `groupid_reset` leaves some of its state.
RESET_HANDLER = replace(
    FIND_OFFLOAD_HANDLER,
    target=f"{_OFFLOAD}:AsyncDoubleBufferGroupOffloadHandler",
    members=("offloaded_group_count", "tensor_tag_to_buf", "group_offload_mapping"),
)
TOWER_RETURNS_TENSOR = Patch(
    target=_TORCH_MODULE,
    members=("forward",),
    reason="For a micro-batch without media, verl calls Qwen2-VL's tower on a blank image and expects a tensor. "
    "transformers 5 returns a record.",
    remove_when="verl reads the record's `pooler_output`.",
)
RECURRENCE_BY_ROW = Patch(
    target="transformers.models.qwen3_5.modeling_qwen3_5:Qwen3_5GatedDeltaNet",
    members=("chunk_gated_delta_rule",),
    reason="Without flash-linear-attention, it accepts the borders of packed rows and ignores them. verl calls it once "
    "for each row only if its signature cannot take them.",
    remove_when="It keeps packed rows apart, or verl no longer trusts its signature.",
)
