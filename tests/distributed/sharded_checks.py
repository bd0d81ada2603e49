"""The fast paths under both versions of FSDP, in bfloat16 as verl has it. These need only torch and transformers."""

import copy
import functools
import itertools

import torch
from shared_pass import SharedPass
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from tests.architectures import make_architecture, make_groups, plain_log_probs
from tests.distributed.cell_reference import relative_error, widened
from tests.e2e.probes.gathering import gather_gradients
from tests.token_rows import token_row

PRECISION = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}


def assert_aligned(experts, _):
    """On a GPU, torch's grouped product demands this."""
    assert experts.gate_up_proj.data_ptr() % 16 == experts.down_proj.data_ptr() % 16 == 0


def shard(model, rank, engine):
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    layers, device = model.get_decoder().layers, torch.empty(0, device=rank.device).device
    experts = [layer.mlp.experts for layer in layers if hasattr(layer.mlp, "experts")]
    for module in experts:
        module.register_forward_pre_hook(assert_aligned)
    if engine == "fsdp":
        options = {"auto_wrap_policy": ModuleWrapPolicy([type(layers[0])]), "device_id": device}
        # A tower asks its weights for their type. And only with this does FSDP 1 align a weight that follows one of
        # a few numbers, such as a tiny model's 2 sinks. The sizes of real models are multiples of 8.
        options["use_orig_params"] = hasattr(model.config, "vision_config") or bool(experts)
        return FullyShardedDataParallel(model, mixed_precision=MixedPrecision(**PRECISION), **options)
    mesh = init_device_mesh(rank.device, (rank.count,))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**PRECISION, cast_forward_inputs=True))
    return model


def share_of(number, rows):
    """Each rank leaves out another group, so ranks differ in their branches and their chunks."""
    return [row for row in rows if row["group"] != (number + 1) % 5]


def fast_gradient(model, rank, engine, rows):
    shared, own = SharedPass(model), share_of(rank.number, rows)
    sharded = shard(model, rank, engine)
    with torch.autocast(rank.device, torch.bfloat16):
        log_probs = shared.log_probs(sharded, [token_row(row, rank.device) for row in own])
    (log_probs * log_probs.new_tensor([value for row in own for value in row["advantages"]])).sum().backward()
    return gather_gradients(sharded)


def plain_gradient(model, rank, engine, rows):
    """Every rank runs every row, since all must make as many calls."""
    sharded, groups = shard(model, rank, engine), {row["group"] for row in share_of(rank.number, rows)}
    for row in rows:
        own, weight = token_row(row, rank.device), row["advantages"][0] * (row["group"] in groups)
        inputs = {name: value.to(rank.device) for name, value in (own.media or {}).items()}
        inputs |= {} if own.positions is None else {"position_ids": own.positions[:, None]}
        with torch.autocast(rank.device, torch.bfloat16):
            logits = sharded(own.tokens[None], use_cache=False, **inputs).logits[0, len(own.prompt) - 1 : -1]
        (weight * logits.float().log_softmax(-1).gather(1, own.response[:, None]).sum()).backward()
    return gather_gradients(sharded)


def assert_as_exact_as_the_plain_path(rank, family, engine):
    model = make_architecture(family, is_tied=family == "qwen3")
    rows, exact = make_groups(model), widened(model)
    for row in (row for number in range(rank.count) for row in share_of(number, rows)):
        (row["advantages"][0] / rank.count * plain_log_probs(exact, row).sum()).backward()
    expected = {name: weight.grad for name, weight in exact.named_parameters()}
    fast, plain = (
        relative_error(way(copy.deepcopy(model), rank, engine, rows), expected)
        for way in (fast_gradient, plain_gradient)
    )
    assert plain < (0.2 if family in ("qwen3_next", "gpt_oss") else 0.05)  # Rounding changes a token's experts.
    assert fast <= 1.5 * plain


for family, engine in itertools.product(
    ("llama", "qwen3", "qwen3_vl", "qwen3_5", "qwen3_next", "gemma3_text", "gpt_oss"), ("fsdp", "fsdp2")
):
    check = functools.partial(assert_as_exact_as_the_plain_path, family=family, engine=engine)
    globals()[f"check_{family}_under_{engine}"] = check
