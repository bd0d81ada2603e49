"""What a step should do, computed from verl's dump of the rollouts, without verl."""

import pytest
import torch

from orarl import plan_step
from tests.e2e.launching import RATE, TEMPERATURE
from tests.tiny_model import make_model, response_log_probs


def planned_advantages(rollouts, oracle_score_of, config):
    """The advantage of each row that should train, by (uid, session). An oracle's session follows its rollouts'.

    `oracle_score_of` maps a ground truth to its oracle's score, and lacks those whose oracle is bad.
    """
    scores = {key: row["score"] for key, row in rollouts.items()}
    oracle_session = 1 + max(session for _, session in rollouts)
    for (uid, _), row in rollouts.items():
        if row["gts"] in oracle_score_of:
            scores[uid, oracle_session] = oracle_score_of[row["gts"]]
    keys = sorted(scores)
    plan = plan_step([scores[key] for key in keys], [key[0] for key in keys], [k not in rollouts for k in keys], config)
    return {keys[row]: advantage for row, advantage in zip(plan.keep, plan.advantages, strict=True)}


def real(rows):
    """Without verl's padding rows."""
    return [row for row in rows if any(row["response_mask"])]


def trained_advantages(rows):
    assert all(len(set(row["advantages"])) == 1 for row in real(rows))
    return {(row["uid"], row["session"]): row["advantages"][0] for row in real(rows)}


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


def assert_scored_by(model, rows, field):
    assert rows
    for row in rows:
        assert row[field] == pytest.approx(log_probs(model, row).tolist(), abs=1e-4)
