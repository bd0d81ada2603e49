"""Log-probabilities without a copy of the logits, against `log_softmax` in float64."""

import os
import subprocess
import sys

import pytest
import torch
from torch.distributions import Categorical

from orarl import response_token_logps
from orarl.losses import softmax
from tests.conftest import DEVICES, ROOT


def assert_exact(device, dtype, way=None, overwrites=False, bonus=0, vocabulary=9000):
    """On logits that are far from 0, not contiguous, and rule some tokens out. `bonus` weighs the entropy."""
    random = torch.Generator().manual_seed(0)
    wide = (300 + 8 * torch.randn(3, 8, vocabulary + 5, generator=random)).to(dtype)
    wide[:, :, 5:8200] = -torch.inf
    tokens, upstream = torch.randint(8200, vocabulary, (3, 4), generator=random), torch.randn(3, 4, generator=random)
    logits, exact = wide.to(device)[:, 1:, 5:].requires_grad_(), wide[:, 1:, 5:].double().requires_grad_()
    arguments = logits.contiguous() if overwrites else logits, tokens.to(device), 2
    if way:
        log_probs, entropy = softmax.TokenLogProbs.apply(*arguments, way, overwrites)
    else:
        log_probs, entropy = softmax.token_log_probs(*arguments, overwrites)
    expected = Categorical(logits=exact[:, 2:6])
    possible = Categorical(logits=exact[:, 2:6, 8195:])  # the entropy's gradient is NaN beside a logit of -inf
    ((log_probs + bonus * entropy if bonus else log_probs).cpu() * upstream).sum().backward()
    ((expected.log_prob(tokens) + bonus * possible.entropy()) * upstream).sum().backward()
    torch.testing.assert_close(log_probs.cpu(), expected.log_prob(tokens).float(), rtol=0, atol=1e-5)
    torch.testing.assert_close(entropy.cpu(), expected.entropy().float(), rtol=0, atol=1e-5)
    torch.testing.assert_close(logits.grad.cpu(), exact.grad.to(dtype))
    assert arguments[0].equal(logits.grad if overwrites else exact.to(logits))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("overwrites", "bonus"), [(False, 0), (True, 0), (True, 0.7)])
@pytest.mark.filterwarnings("error:Log-probabilities are computed in chunks")
def test_values_entropy_and_gradient(device, dtype, overwrites, bonus):
    for vocabulary in (9000, 9008):  # The kernel reads a multiple of 16 in another way.
        assert_exact(device, dtype, overwrites=overwrites, bonus=bonus, vocabulary=vocabulary)


def test_the_kernels_in_triton_s_interpreter():
    pytest.importorskip("triton")
    code = "from tests.unit.test_softmax import *; from orarl.losses.softmax_kernels import Kernels\n"
    code += "assert_exact('cpu', torch.float32, Kernels); assert_exact('cpu', torch.float16, Kernels, True, 0.7)\n"
    code += "assert_exact('cpu', torch.float32, Kernels, vocabulary=9008)"
    assert not subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}
    ).returncode


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["_forward", "_backward"])
def test_the_kernels_compile_for_an_a100_and_an_h100(name, capability, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from orarl.losses import softmax_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(softmax_kernels, name)
    types = {"logits": "*bf16", "gradient": "*bf16", "tokens": "*i64", "results": "*fp32", "upstream": "*fp32"}
    values = {"block": softmax_kernels._BLOCK, "vocabulary": 151936, "has_entropy": True}
    constants = {argument.name: values[argument.name] for argument in kernel.params if argument.is_constexpr}
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": softmax_kernels._WARPS})
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.parametrize("temperature", [1, 0.6])
def test_the_entropy_alone(temperature):
    logits = 4 * torch.randn(70, 50, generator=torch.Generator().manual_seed(0))
    expected = Categorical(logits=logits / temperature).entropy()
    torch.testing.assert_close(softmax.token_entropy(logits, temperature), expected)


def test_the_first_and_the_second_derivative():
    logits, tokens = torch.linspace(-2, 2, 40).double().sin().reshape(2, 4, 5), torch.tensor([[1, 4], [0, 0]])
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda values: response_token_logps(values, tokens, 2), logits.requires_grad_())
        assert check(lambda values: softmax.token_log_probs(values, tokens, 1), logits)


def test_nothing_of_the_logits_size_is_allocated_without_a_gradient():
    logits, tokens = torch.zeros(4, 65, 4000, dtype=torch.bfloat16)[:, :-1], torch.zeros(4, 60, dtype=torch.long)
    with torch.profiler.profile(profile_memory=True) as profile:
        response_token_logps(logits, tokens, 3)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < logits.nbytes / 16
