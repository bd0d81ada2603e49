"""A gated delta layer over a packed sequence, against each row alone and a token at a time in float64."""

import itertools
import sys
from unittest import mock

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu

from orarl.models.passes.architectures import why_not_shared
from orarl.models.passes.packing import Branches
from orarl.models.passes.recurrence import BranchingRecurrence
from tests.architectures import make_architecture
from tests.conftest import DEVICES

# Prompts shorter than the convolution, responses of no token, and sequences around the kernels' chunk of 64.
GROUPS = [(1, [5, 2]), (2, [0]), (130, [70, 65, 64, 17, 16, 1, 0]), (64, [129, 3])]
FIND_LIBRARY = "orarl.models.passes.recurrence.find_library_rule"


def by_definition(query, key, value, g, beta, state):
    outputs = []
    query, key = (each.repeat_interleave(value.shape[1] // each.shape[1], 1) for each in (query, key))
    query, key = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (query, key))
    for q, k, v, decay, rate in zip(query, key, value, g, beta, strict=True):
        state = state * decay.exp()[:, None, None]
        surprise = v - torch.einsum("hk,hkv->hv", k, state)
        state = state + rate[:, None, None] * k[:, :, None] * surprise[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs), state


def zero_states(count, query, value):
    return query.new_zeros(count, value.shape[2], query.shape[3], value.shape[3])


def library_rule(q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens):
    """What flash-linear-attention documents and demands for sequences laid end to end."""
    assert (len(q), use_qk_l2norm_in_kernel, cu_seqlens.dtype) == (1, True, torch.int64)
    assert cu_seqlens.diff().min() > 0
    states = zero_states(len(cu_seqlens) - 1, q, v) if initial_state is None else initial_state
    results = [
        by_definition(*(each[0, start:end] for each in (q, k, v, g, beta)), state)
        for (start, end), state in zip(itertools.pairwise(cu_seqlens.tolist()), states, strict=True)
    ]
    outputs, finals = zip(*results, strict=True)
    return torch.cat(outputs)[None], torch.stack(finals) if output_final_state else None


def library_convolution(x, weight, bias, activation, seq_idx=None):
    assert (x.stride(1), activation, seq_idx) == (1, "silu", None)
    return silu(conv1d(pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight)))


def replaced(layer, **functions):
    """transformers 5.9 keeps the functions in the layer, and later versions in its module."""
    if hasattr(layer, "chunk_gated_delta_rule"):
        return mock.patch.multiple(layer, **functions)
    renamed = {name.replace("chunk", "torch_chunk"): function for name, function in functions.items()}
    return mock.patch.multiple(sys.modules[type(layer).__module__], **renamed)


def row_by_row(layer, hidden):
    def rule(query, key, value, g, beta, **_):
        inputs = [each[0] for each in (query, key, value, g, beta)]
        return by_definition(*inputs, zero_states(1, query, value)[0])[0][None], None

    def convolve(x, weight, bias, **_):
        return silu(conv1d(pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight)))

    pieces, outputs = iter(hidden.split([size for prompt, sizes in GROUPS for size in (prompt, *sizes)], 1)), []
    with replaced(layer, chunk_gated_delta_rule=rule, causal_conv1d_fn=convolve):
        for length, sizes in GROUPS:
            prompt = next(pieces)
            for number in range(len(sizes)):
                outputs.append(layer(torch.cat([prompt, next(pieces)], 1))[:, length if number else 0 :])
    return torch.cat(outputs, 1)


def assert_exact(decoder_layer, exact_layer, device, dtype, tolerance):
    random, branches = torch.Generator().manual_seed(0), Branches(GROUPS)
    hidden, upstream = torch.randn(2, 1, sum(branches.parts), 32, generator=random)
    recurrence = BranchingRecurrence(decoder_layer.to(device, dtype))
    recurrence.is_on, recurrence._branches = True, branches
    results = []
    for layer, run in ((decoder_layer.linear_attn, lambda layer, x: layer(x)), (exact_layer, row_by_row)):
        inputs = hidden.to(layer.dt_bias).requires_grad_()
        output = run(layer, inputs)
        gradients = torch.autograd.grad(output, [inputs, *layer.parameters()], upstream.to(output))
        results.append([output, gradients[0], torch.cat([each.flatten() for each in gradients[1:]])])
    for found, expected in zip(*results, strict=True):
        assert (found.cpu() - expected).norm() <= tolerance * expected.norm()


@pytest.fixture(params=["qwen3_5_text", "qwen3_next"])
def layers(request):
    """A decoder layer, and its gated delta layer again in float64."""
    ours, exact = (make_architecture(request.param, linear_num_value_heads=4).model.layers[0] for _ in range(2))
    plain_norm = vars(sys.modules[type(exact).__module__])[f"{type(exact).__name__[:-12]}RMSNormGated"]
    exact.linear_attn.norm = plain_norm(exact.linear_attn.head_v_dim)  # The library's own runs only on a GPU.
    return ours, exact.linear_attn.double()


@pytest.mark.parametrize("device", DEVICES)
def test_the_device_s_own_kernels_give_each_row_s_output_and_gradient(layers, device, caplog):
    assert_exact(*layers, device, *((torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 0.03)))
    assert "flash-linear-attention failed" not in caplog.text


def test_our_calls_of_the_libraries_are_exact_by_their_definitions(layers, monkeypatch, caplog):
    monkeypatch.setattr(FIND_LIBRARY, lambda: library_rule)
    with replaced(layers[0].linear_attn, causal_conv1d_fn=library_convolution):
        assert_exact(*layers, "cpu", torch.float32, 1e-5)
    assert "flash-linear-attention failed" not in caplog.text


def test_a_library_that_loses_the_gradient_of_the_final_state_is_not_taken(layers, monkeypatch, caplog):
    def forgetful(*args, **kwargs):
        output, finals = library_rule(*args, **kwargs)
        return output, None if finals is None else finals.detach()

    monkeypatch.setattr(FIND_LIBRARY, lambda: forgetful)
    assert_exact(*layers, "cpu", torch.float32, 1e-5)
    assert "flash-linear-attention failed: its result is off by" in caplog.text


def test_a_model_that_lacks_a_member_does_not_share_its_prompts_and_says_which(monkeypatch):
    model = make_architecture("qwen3_5_text")
    assert why_not_shared(model.config) is None
    kind = type(model.model.layers[0].linear_attn)

    def build(layer, *args, stock=kind.__init__, **kwargs):
        stock(layer, *args, **kwargs)
        del layer.conv_kernel_size

    monkeypatch.setattr(kind, "__init__", build)
    assert "has no attribute 'conv_kernel_size'" in why_not_shared(model.config)
