"""The gradient that a cell of the matrix should have: in float64, a row at a time, with neither orarl nor verl."""

import contextlib
import copy

import torch

from tests.architectures import plain_logits

TEMPERATURE, GROWTH = 0.7, 1.1  # the actor's trained weights are multiplied by the second, to part from its reference
KL, OPD, ANCHOR, OFFLINE, PREFERRED = 0.3, 0.2, 0.5, 0.15, 0.4


def widened(model):
    model = copy.deepcopy(model).double().eval()
    model.set_experts_implementation("eager")  # the grouped product has no float64
    return model


def distributions(model, rows, temperature):
    return torch.cat([(plain_logits(model, row) / temperature).log_softmax(-1) for row in rows])


def chosen(log_probs, tokens):
    return log_probs[range(len(tokens)), tokens]


def expected_gradient(model, teacher, rows, demonstrations, *, has_kl, is_anchored):
    """By the weights' names. `model` may have an adapter, without which it is its own reference."""
    actor, reference = widened(model), widened(model)
    trained = {name: weight for name, weight in actor.named_parameters() if weight.requires_grad}
    for weight in trained.values():
        weight.data = (weight.data.float() * GROWTH).double()

    tokens = [token for row in rows for token in row["responses"]]
    student = distributions(actor, rows, TEMPERATURE)
    log_probs = chosen(student, tokens)
    loss = -(log_probs * torch.tensor([value for row in rows for value in row["advantages"]])).mean()
    if has_kl:
        with torch.no_grad(), getattr(reference, "disable_adapter", contextlib.nullcontext)():
            before = chosen(distributions(reference, rows, TEMPERATURE), tokens)
        loss = loss + KL * (0.5 * (log_probs - before) ** 2).mean()
    if teacher is not None:
        taught = distributions(widened(teacher), rows, TEMPERATURE).detach()
        is_sampled = torch.tensor([not row["is_oracle"] for row in rows for _ in row["responses"]])
        advantages = (chosen(taught, tokens) - log_probs).detach().clamp(-10, 10)
        loss = loss - OPD * (advantages * log_probs)[is_sampled].mean()
        if is_anchored:
            loss = loss + ANCHOR * (taught.exp() * (taught - student)).sum(-1).mean()
    if demonstrations:
        student = distributions(actor, demonstrations, 1)
        loss = loss - OFFLINE * chosen(student, [token for row in demonstrations for token in row["responses"]]).mean()
        if is_anchored:
            likeliest = distributions(widened(teacher), demonstrations, 1).argmax(-1)
            loss = loss - PREFERRED * chosen(student, likeliest).mean()
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return dict(zip(trained, gradients, strict=True))


def relative_error(found, expected):
    assert found.keys() <= expected.keys(), found.keys() - expected.keys()
    errors = torch.cat([(found.get(name, 0) - gradient).flatten() for name, gradient in expected.items()])
    return (errors.norm() / torch.cat([gradient.flatten() for gradient in expected.values()]).norm()).item()
