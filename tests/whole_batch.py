"""The gradient that an update should have: verl's loss of all its rows at once, in float64, with no rank or padding."""

import torch
from torch.distributions import Categorical
from torch.nn.utils.rnn import pad_sequence
from verl.trainer.ppo.core_algos import agg_loss, get_policy_loss_fn, kl_penalty

from tests.tiny_model import response_log_probs, response_logits


def whole_batch_gradient(model, rows, actor, temperature):
    """Sets the gradients of a float64 `model`. Returns them as one vector, and the update's metrics."""

    def column(name):
        values = [torch.tensor(row[name], dtype=torch.float64) for row in rows if name in row]
        return pad_sequence(values, batch_first=True) if values else None

    each = [response_log_probs(model, row["prompts"], row["responses"], temperature) for row in rows]
    log_probs, mask = pad_sequence(each, batch_first=True), column("response_mask").bool()
    sizes = {"batch_num_tokens": sum(map(len, each)), "global_batch_size": len(rows)}
    actor.global_batch_info.update(sizes, loss_scale_factor=actor.loss_scale_factor)
    loss, metrics = get_policy_loss_fn(actor.policy_loss.loss_mode)(
        column("old_log_probs"),
        log_probs,
        column("advantages"),
        mask,
        actor.loss_agg_mode,
        actor,
        column("rollout_is_weights"),
    )
    metrics["actor/pg_loss"] = loss.item()
    if actor.use_kl_loss:
        kl = kl_penalty(log_probs, column("ref_log_prob"), actor.kl_loss_type)
        loss = loss + actor.kl_loss_coef * agg_loss(kl, mask, actor.loss_agg_mode, **actor.global_batch_info)
    if actor.entropy_coeff:
        logits = [response_logits(model, row["prompts"], row["responses"]) / temperature for row in rows]
        entropy = pad_sequence([Categorical(logits=row).entropy() for row in logits], batch_first=True)
        loss = loss - actor.entropy_coeff * agg_loss(entropy, mask, actor.loss_agg_mode, **actor.global_batch_info)
    model.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]), metrics


def assert_same_gradient(found, expected):
    error, size = (found - expected).norm(), expected.norm()
    assert error <= 1e-5 * size, f"The gradients differ by {error / size:.1e}, relative."
