"""Attention over a packed sequence, on each kernel, against each row alone in float64."""

import functools

import pytest
import torch
from torch.nn.attention import varlen

from orarl.models.passes import attention, ragged
from orarl.models.passes.packing import Branches
from orarl.models.passes.ragged import CpuKernel, GpuKernel
from tests.conftest import DEVICES
from tests.flash_on_cpu import flash_on_cpu

CPU = torch.device("cpu")
# A prompt's length and its responses'. Some are longer than a kernel's block, and some have one token or none.
PACKS = {
    "ragged": [(3, [9, 7, 2, 0]), (4, [2]), (300, [140, 135, 1]), (1, [20, 20])],
    "one_branch_of_one_token": [(5, [1, 1])],
    "no_branch": [(40, [3])],
}


def attend_row_by_row(query, key, value, scale, groups, window=None, sinks=None):
    """Each response follows a copy of its prompt."""
    outputs, start = [], 0
    for prompt, sizes in groups:
        shared, start = list(range(start, start + prompt)), start + prompt
        for number, size in enumerate(sizes):
            row, start = shared + list(range(start, start + size)), start + size
            k, v = (states[0, :, row].repeat_interleave(query.shape[1] // key.shape[1], 0) for states in (key, value))
            scores = scale * query[0, :, row] @ k.mT + torch.full((len(row), len(row)), -torch.inf).triu(1)
            scores = scores + torch.full((len(row), len(row)), -torch.inf).tril(-(window or len(row)))
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(row), 1)], 2)
            outputs.append((scores.softmax(-1)[..., : len(row)] @ v)[:, prompt if number else 0 :])
    return torch.cat(outputs, 1).transpose(0, 1)[None]


def assert_exact(attend, groups, device, dtype, size=16, window=None, has_sinks=False):
    random, tokens = torch.Generator().manual_seed(1), sum(prompt + sum(sizes) for prompt, sizes in groups)
    states = [torch.randn(1, heads, tokens, size, generator=random).to(dtype) for heads in (8, 2, 2)]
    states += [torch.randn(8, generator=random).to(dtype)] * has_sinks
    upstream = torch.randn(1, tokens, 8, size, generator=random).to(dtype)
    ours, exact = ([each.to(*kind).requires_grad_() for each in states] for kind in ([device], [torch.float64]))
    outputs = (
        attend(*ours[:3], size**-0.5, Branches(groups), window, *ours[3:]),
        attend_row_by_row(*exact[:3], size**-0.5, groups, window, *exact[3:]),
    )
    found, expected = (
        [output, *torch.autograd.grad(output, inputs, upstream.to(output))]
        for output, inputs in zip(outputs, (ours, exact), strict=True)
    )
    for one, other in zip(found, expected, strict=True):
        assert (one.cpu() - other).norm() <= max(1.5 * torch.finfo(dtype).eps, 1e-5) * other.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float16, 16)])
@pytest.mark.parametrize("pack", PACKS)
def test_the_device_s_fused_kernel_is_taken_and_is_exact(device, dtype, size, pack):
    kernel = ragged.find_ragged_kernel(torch.empty(0, device=device).device, dtype, size)
    assert kernel is (CpuKernel if device == "cpu" else GpuKernel)
    assert_exact(functools.partial(ragged.attend_at_once, kernel), PACKS[pack], device, dtype, size)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pack", PACKS)
def test_a_call_for_each_sequence_is_exact(device, pack, monkeypatch):
    monkeypatch.setattr(attention, "_MASK_ROWS", 50)
    assert_exact(attention.attend_in_turn, PACKS[pack], device, torch.float32)


@pytest.mark.parametrize("pack", PACKS)
def test_our_calls_of_the_gpu_s_operators_are_exact_by_their_definition(pack):
    with flash_on_cpu():
        assert_exact(functools.partial(ragged.attend_at_once, GpuKernel), PACKS[pack], "cpu", torch.bfloat16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("window", "has_sinks"), [(1, True), (4, False), (128, True), (441, False), (None, True)])
@pytest.mark.parametrize("pack", PACKS)
def test_sliding_windows_and_sinks_are_exact_in_every_way(device, window, has_sinks, pack):
    options = {"window": window, "has_sinks": has_sinks}
    kernel = ragged.find_ragged_kernel(torch.empty(0, device=device).device, torch.float16, 16, True)
    assert_exact(functools.partial(ragged.attend_at_once, kernel), PACKS[pack], device, torch.float16, **options)
    assert_exact(attention.attend_in_turn, PACKS[pack], device, torch.float32, **options)
    with flash_on_cpu():
        assert_exact(functools.partial(ragged.attend_at_once, GpuKernel), PACKS[pack], "cpu", torch.float16, **options)


@pytest.mark.parametrize(
    ("prompt", "responses", "window"),
    [(256, [2048] * 4, 2305), (4096, [32] * 4, None), (2048, [2048] * 4, None), (256, [2048], None)],
)
def test_only_long_responses_to_a_short_prompt_take_one_call_with_copied_keys(prompt, responses, window):
    assert Branches([(prompt, responses)] * 3).window_of_one_call == window


def test_that_definition_serves_torch_s_own_caller_too():
    def attend(query, key, value, scale, branches, window):
        spans = branches.ragged(CPU).own
        states = [each[0].repeat_interleave(8 // each.shape[1], 0).transpose(0, 1) for each in (query, key, value)]
        sizes = *spans.bounds, max(spans.queries), max(spans.keys)
        return varlen.varlen_attn(*states, *sizes, scale=scale, window_size=((window or 0) - 1, 0))[None]

    with flash_on_cpu():
        for window in (None, 5):
            assert_exact(attend, [(9, [4]), (30, [1])], "cpu", torch.bfloat16, window=window)


def test_a_kernel_that_disagrees_is_not_taken(monkeypatch, caplog):
    def in_base_two(states, spans, scale, forward=CpuKernel.forward):
        output, log_total = forward(states, spans, scale)
        return output, log_total * 1.4427

    monkeypatch.setattr(CpuKernel, "forward", in_base_two)
    assert ragged.find_ragged_kernel.__wrapped__(CPU, torch.bfloat16, 16) is None
    assert "fused kernel failed: its result is off by" in caplog.text


@pytest.mark.parametrize("window", [None, 400])
def test_a_layer_keeps_no_copy_of_the_prompt_s_keys_for_its_responses(window):
    states, saved = [torch.zeros(1, heads, 500 + 16 * 4, 16, requires_grad=True) for heads in (8, 2, 2)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        output = ragged.attend_at_once(CpuKernel, *states, 1.0, Branches([(500, [4] * 16)]), window)
    assert sum(saved) == sum(each.numel() for each in (*states, output, output[..., 0]))
