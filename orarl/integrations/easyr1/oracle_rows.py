"""Puts oracles into EasyR1's batches, both to have its reward manager score them and to train on them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor
from verl.protocol import DataProto

from orarl.data.samples import Sample
from orarl.oracles.oracle import Oracle


def call_reward_manager(
    manager: Any, data_config: Any, padding: int, samples: Sequence[Sample], oracles: Sequence[Oracle]
) -> list[float | BaseException]:
    """Return each oracle's score, or the error that the reward function raised on it.

    The oracles are sent apart from the rollouts, so that they count in none of the function's metrics.
    """
    responses, mask = _pad([oracle.token_ids for oracle in oracles], data_config.max_response_length, padding)
    truths = np.fromiter((sample[data_config.answer_key] for sample in samples), object)
    rows = DataProto.from_dict({"responses": responses, "response_mask": mask}, {"ground_truth": truths})

    def call(batch: DataProto) -> list[float | BaseException]:
        try:
            token_scores, _ = ray.get(manager.compute_strictly.remote(batch))
        except ray.exceptions.RayTaskError as error:
            if len(batch) == 1:
                return [error.cause]
            return [call(batch[number : number + 1])[0] for number in range(len(batch))]  # finds the rows that fail
        return list(token_scores.sum(-1).tolist())

    return call(rows)


def as_rows(siblings: DataProto, oracles: Sequence[Oracle], padding: int) -> DataProto:
    """Replace each sibling rollout's response by an oracle. The position ids do not depend on the response."""
    columns, width = siblings.batch, siblings.batch["responses"].shape[1]
    columns["responses"], columns["response_mask"] = _pad([oracle.token_ids for oracle in oracles], width, padding)
    columns["input_ids"][:, -width:] = columns["responses"]
    columns["attention_mask"][:, -width:] = columns["response_mask"]
    return siblings


def _pad(rows: Sequence[list[int]], width: int, padding: int) -> tuple[Tensor, Tensor]:
    tokens = torch.tensor([row + [padding] * (width - len(row)) for row in rows])
    return tokens, (torch.arange(width) < torch.tensor(list(map(len, rows)))[:, None]).long()
