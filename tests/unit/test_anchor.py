import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orarl.losses.anchor import LOG_FLOOR, Head, token_kl

PLACES = torch.tensor([1, 2, 3, 6, 7])


@pytest.fixture(autouse=True)
def _chunks_of_two_positions(monkeypatch):
    monkeypatch.setattr("orarl.losses.anchor._CHUNK_ELEMENTS", 2 * 11)


def logits(positions, seed, vocabulary=11):
    return 3 * torch.randn(positions, vocabulary, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def value_and_gradient(function, student):
    student = student.clone().requires_grad_()
    kl = function(student)
    (kl * torch.arange(1, len(kl) + 1)).sum().backward()
    return kl.detach(), student.grad


def plain_kl(student, teacher, reverse):
    pair = [torch.distributions.Categorical(logits=each) for each in (teacher, student[PLACES, : teacher.shape[1]])]
    return torch.distributions.kl_divergence(*(reversed(pair) if reverse else pair))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("width", [11, 9])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 0.03)]
)
def test_value_and_gradient_are_those_of_whole_distributions(reverse, width, dtype, tolerance):
    student, teacher = logits(8, 0).to(dtype), logits(5, 1, width).to(dtype)
    found = value_and_gradient(lambda s: token_kl(s, PLACES, teacher.__getitem__, reverse), student)
    expected = value_and_gradient(lambda s: plain_kl(s, teacher.double(), reverse), student.double())
    torch.testing.assert_close([part.double() for part in found], list(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_token_that_both_rule_out_changes_nothing(reverse):
    student, teacher = logits(8, 0), logits(5, 1)
    student[:, -1] = teacher[:, -1] = -math.inf
    found = value_and_gradient(lambda s: token_kl(s, PLACES, teacher.__getitem__, reverse), student)
    torch.testing.assert_close(found, value_and_gradient(lambda s: plain_kl(s, teacher[:, :-1], reverse), student))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("first_rules_out", [False, True])
def test_a_token_that_one_rules_out_gives_a_finite_value_and_gradient(reverse, first_rules_out):
    even, certain = torch.zeros(1, 2), torch.tensor([[0, -math.inf]])
    first, second = (certain, even) if first_rules_out else (even, certain)
    student, teacher = (first, second) if reverse else (second, first)
    kl, gradient = value_and_gradient(lambda s: token_kl(s, torch.tensor([0]), teacher.__getitem__, reverse), student)
    assert kl.item() == pytest.approx(math.log(2) if first_rules_out else -math.log(2) - LOG_FLOOR / 2)
    assert gradient.isfinite().all()


def test_nothing_but_the_gradient_is_larger_than_a_chunk():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not function.is_view and not function._schema.is_mutable:
                sizes.append(result.numel())
            return result

    student, hidden, head = logits(20, 0).requires_grad_(), logits(20, 1, 4), Head(logits(11, 2, 4))
    with Sizes():
        torch.autograd.grad(token_kl(student, torch.arange(20), lambda part: head.logits(hidden[part])).sum(), student)
    assert [size for size in sizes if size > 2 * 11] == [student.numel()]


def test_the_head_scores_tokens_and_floors_those_that_it_rules_out_or_lacks():
    bias, hidden = torch.zeros(11, dtype=torch.float64).index_fill(0, torch.tensor(4), -math.inf), logits(5, 0, 4)
    head = Head(logits(11, 1, 4), bias, scale=0.5, temperature=2)
    expected = ((hidden @ head.weight.T + bias) / 4).log_softmax(-1)
    log_probs, likeliest = head.score(hidden, torch.tensor([0, 10, 3, 4, 11]))
    assert log_probs.tolist() == pytest.approx(
        [*expected[[0, 1, 2], [0, 10, 3]].tolist(), LOG_FLOOR, LOG_FLOOR], abs=1e-5
    )
    assert torch.equal(likeliest, expected.argmax(-1))
    assert [len(column) for column in head.score(hidden[:0], likeliest[:0])] == [0, 0]
