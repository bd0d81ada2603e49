"""Oracles as rows of EasyR1's batches, and their scores from its reward manager."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor
from verl.protocol import DataProto

from orarl.oracles.oracle import Oracle

logger = logging.getLogger(__name__)


def score_oracles(
    manager: Any, oracles: Sequence[Oracle], truths: Sequence[Any], width: int, padding: int
) -> list[float | None]:
    """None for one that is unusable, or on which the reward function raises.

    They go apart from the rollouts, so that they are in none of the function's metrics.
    """
    numbers = [number for number, oracle in enumerate(oracles) if oracle.fault is None]
    scores: list[float | None] = [None] * len(oracles)
    if not numbers:
        return scores
    responses, mask = _pad([oracles[number].token_ids for number in numbers], width, padding)
    column = np.fromiter((truths[number] for number in numbers), object)
    rows = DataProto.from_dict({"responses": responses, "response_mask": mask}, {"ground_truth": column})
    try:
        for number, score in zip(numbers, ray.get(manager.compute_reward.remote(rows))[0].sum(-1), strict=True):
            scores[number] = float(score)
    except ray.exceptions.RayTaskError as error:
        if len(oracles) > 1:  # find those that fail
            return [score_oracles(manager, [o], [t], width, padding)[0] for o, t in zip(oracles, truths, strict=True)]
        logger.error("orarl: the reward function failed on the oracle of [%s]: %r", oracles[0].sample, error.cause)
    return scores


def as_rows(siblings: DataProto, oracles: Sequence[Oracle], padding: int) -> DataProto:
    """Each oracle in place of a rollout's response. Position ids go on from the prompt's, whatever the response is."""
    columns, width = siblings.batch, siblings.batch["responses"].shape[1]
    columns["responses"], columns["response_mask"] = _pad([oracle.token_ids for oracle in oracles], width, padding)
    columns["input_ids"][:, -width:] = columns["responses"]
    columns["attention_mask"][:, -width:] = columns["response_mask"]
    return siblings


def _pad(rows: Sequence[list[int]], width: int, padding: int) -> tuple[Tensor, Tensor]:
    tokens = torch.tensor([row + [padding] * (width - len(row)) for row in rows])
    return tokens, (torch.arange(width) < torch.tensor(list(map(len, rows)))[:, None]).long()
