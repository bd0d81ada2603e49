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
PLAIN_ENTROPY = Patch(
    target=_ENGINE,
    members=("prepare_model_outputs",),
    reason="verl's `calculate_entropy` keeps copies of the logits for a backward pass that a metric does not need, "
    "and stops their gradient from overwriting them.",
    remove_when="The engine can compute the entropy without a gradient.",
)

REFERENCE_ADAPTER = Patch(
    target=_ENGINE,
    members=("disable_adapter",),
    reason="Under LoRA the reference is the actor without its adapter. It must have the imitated one instead.",
    remove_when="The reference can be an adapter of its own.",
)

# The teacher

TEACHER_ENGINE = Patch(
    target=_ENGINE,
    members=("_build_module", "_build_fsdp_module", "use_remove_padding", "prepare_model_outputs"),
    reason="verl's loader rounds the rotary frequencies, it always offloads a model that does not train, and it "
    "returns log-probs over the teacher's own vocabulary.",
    remove_when="The engine takes a loader and an offload setting, and can return hidden states.",
)
# While the engine shards its model, this setting alone decides whether the shards stay on the CPU.
TEACHER_OFFLOAD = replace(TEACHER_ENGINE, target="verl.workers.config:FSDPEngineConfig", members=("forward_only",))
# The terms read the input of the teacher's last layer, because all of its logits would not fit in memory.
TEACHER_HIDDEN_STATES = replace(TEACHER_ENGINE, target=_TORCH_MODULE, members=("forward",))

# The fast paths

SHARED_PROMPTS = Patch(
    target=_ENGINE,
    members=("_build_module", "forward_backward_batch", "prepare_model_inputs", "use_remove_padding"),
    reason="verl computes a prompt once for each of its rows. We pack it once, and give the model an attention that "
    "lets each response see it.",
    remove_when="The engine shares the prompt of a group.",
)
WHOLE_GROUPS = Patch(
    target=_ENGINE_MODULE,
    members=("prepare_micro_batches",),
    reason="It counts a group's prompt once for each row, and puts the rows of a group in different micro-batches.",
    remove_when="It is a method of the engine.",
)
RESPONSE_OUTPUTS = Patch(
    target=_ENGINE,
    members=("_build_fsdp_module", "forward_backward_batch", "prepare_model_inputs", "prepare_model_outputs"),
    reason="verl computes logits at every position. We make the last layer read only those that predict a response.",
    remove_when="The engine computes logits for the responses alone.",
)
# verl's fused kernels never call the last layer, so the responses' positions are picked at the last norm.
RESPONSE_STATES = replace(RESPONSE_OUTPUTS, target=_TORCH_MODULE, members=("forward",))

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
# The last two patches hold only while the engine builds and shards its model, so these wrap those methods.
WHILE_BUILDING = replace(ONE_MODEL_AT_A_TIME, target=_ENGINE, members=("_build_module",))
WHILE_SHARDING = replace(HEAD_WITH_THE_ROOT, target=_ENGINE, members=("_build_fsdp_module",))
ADAPTER_STAYS_TRAINABLE = Patch(
    target=_ENGINE,
    members=("disable_adapter",),
    reason="FSDP2 notes which weights train at the first pass. That may be the reference's pass, in which none does.",
    remove_when="verl initialises FSDP2 before it disables an adapter.",
)
FREEZE_VISION_TOWER = Patch(
    target=_ENGINE,
    members=("_build_fsdp_module",),
    reason="No engine reads `freeze_vision_tower`. The tower must be frozen after LoRA has added its adapters.",
    remove_when="The engine reads that setting.",
)
ONE_TOWER_CALL = Patch(
    target=_ENGINE,
    members=("prepare_model_inputs",),
    reason="A call of a sharded vision tower is a collective, and verl makes one for images and one for videos. A rank "
    "whose micro-batch has both would wait for ever for the others.",
    remove_when="verl calls the tower once for each micro-batch.",
)
FRESH_OFFLOAD = Patch(
    target=_ENGINE,
    members=("_build_fsdp_module", "forward_step", "forward_backward_batch"),
    reason="The handler of activation offload counts layers up in the forward pass and down in the backward pass. That "
    "pass does not reach a frozen vision tower, and the self-check has none, so the next micro-batch would fail.",
    remove_when="Each forward pass resets the handler.",
)
# verl keeps the handler in a closure, and the handler's own `groupid_reset` leaves some of its state.
FIND_OFFLOAD_HANDLER = replace(FRESH_OFFLOAD, target=_OFFLOAD, members=("get_activation_offload_context",))
RESET_HANDLER = replace(
    FRESH_OFFLOAD,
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
