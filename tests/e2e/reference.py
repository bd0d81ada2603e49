"""What a step should do, computed from verl's dump of the rollouts, without verl or orarl."""

import itertools

import pytest
import torch

from tests.plain_plan import plain_plan
from tests.tiny_model import make_model, response_log_probs

TEMPERATURE, RATE = 0.7, 0.5  # of every launch on the tiny model


def planned_advantages(rollouts, oracle_score_of, penalties=None, **settings):
    """Return the advantage of each row that should train, by (prompt, session).

    An oracle's session follows those of its rollouts. `oracle_score_of` maps a ground truth to its oracle's score,
    and lacks those whose oracle is bad. `penalties` holds each row's KL penalty.
    """
    scores = {key: row["score"] for key, row in rollouts.items()}
    oracle_session = 1 + max(session for _, session in rollouts)
    for (prompt, _), row in rollouts.items():
        if row["gts"] in oracle_score_of:
            scores[prompt, oracle_session] = oracle_score_of[row["gts"]]
    keys = sorted(scores)
    kept = plain_plan(
        scores=[scores[key] for key in keys],
        group_ids=[prompt for prompt, _ in keys],
        is_oracle=[key not in rollouts for key in keys],
        penalties=[penalties[key] for key in keys] if penalties else None,
        **settings,
    )
    return {keys[row]: advantage for row, advantage in kept.items()}


def real(rows):
    """Without padding."""
    return [row for row in rows if not row["is_padding"]]


def trained_advantages(rows):
    """Each row has one advantage, on every token that rollout correction has not rejected."""
    counted = {row["key"]: set(itertools.compress(row["advantages"], row["response_mask"])) for row in real(rows)}
    assert len(counted) == len(real(rows))
    assert all(len(values) == 1 for values in counted.values())
    return {key: values.pop() for key, values in counted.items()}


def log_probs(model, row):
    return response_log_probs(model, row["prompts"], row["responses"], TEMPERATURE)


def model_after_update(rows):
    """The tiny model after one step down the token-mean policy gradient of `rows`."""
    model = make_model()
    terms = [
        log_probs(model, row) * torch.tensor(row["advantages"]) * torch.tensor(row.get("rollout_is_weights", 1.0))
        for row in real(rows)
    ]
    (-torch.cat(terms).mean()).backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    return model


def assert_scored_by(model, rows, field, tolerance=1e-4):
    assert rows
    for row in rows:
        assert row[field] == pytest.approx(log_probs(model, row).tolist(), abs=tolerance)
