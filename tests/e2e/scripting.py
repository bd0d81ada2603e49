"""Launches verl on rollouts that are written down, and holds what it trained on to the plain references."""

import json

import pytest
import torch

from tests.e2e.launching import KEEP_BARE, PROBES, train_tiny_model
from tests.e2e.reference import log_probs, real, trained_advantages
from tests.plain_objective import gradient_of
from tests.plain_plan import plain_plan
from tests.tiny_model import make_tokenizer
from tests.whole_batch import assert_same_gradient

SWITCH = "algorithm.adv_estimator=orarl"
FIRST_DIGIT = f"reward.custom_reward_function.path='{PROBES / 'script.py'}'"  # A score is that digit, out of 9.


def train_on_queues(folder, rows, queues, *overrides, **options):
    """One step, in which each prompt gets the responses of its queue in turn."""
    (folder / "queues.json").write_text(json.dumps(queues))
    common = "actor_rollout_ref.model.external_lib=[spy,queued]", KEEP_BARE, "trainer.total_training_steps=1"
    return train_tiny_model(folder, rows, *common, *overrides, **options)


def by_text(rows):
    """Return each row's advantage, by the texts of its prompt and of its own tokens."""
    advantages, tokenizer, found = trained_advantages(rows), make_tokenizer(), {}
    for row in real(rows):
        own = [token for token, counts in zip(row["responses"], row["response_mask"], strict=True) if counts]
        found[row["key"][0], tokenizer.decode(own, skip_special_tokens=True)] = advantages[row["key"]]
    assert len(found) == len(advantages)
    return found


def plan_of(prompt, rollouts, oracle=None, score=lambda text: int(text[0]) / 9, **settings):
    texts = [*rollouts, *([] if oracle is None else [oracle])]
    is_oracle = [number == len(rollouts) for number in range(len(texts))]
    kept = plain_plan(list(map(score, texts)), [0] * len(texts), is_oracle, **settings)
    return {(prompt, texts[number]): value for number, value in kept.items()}


def counted(row, values):
    return values[torch.tensor(row["response_mask"]).bool()]


def policy_loss(model, rows):
    """The mean over the tokens that count, before the weights have moved."""
    terms = [
        counted(r, log_probs(model, r) * torch.tensor(r["advantages"]) * torch.tensor(r.get("rollout_is_weights", 1.0)))
        for r in real(rows)
    ]
    return -torch.cat(terms).mean()


def assert_step(run, model, expected, step=1, further_loss=lambda model, rows: 0):
    """The step's one update trained on the `expected` advantages, and has their gradient under a float64 `model`."""
    [rows] = run.calls("train", step)
    assert by_text(rows) == pytest.approx(expected, abs=1e-5)
    loss = policy_loss(model, rows) + further_loss(model, real(rows))
    assert_same_gradient(*run.gradients(step), gradient_of(loss, model))
