"""Reads and writes rows and oracles in EasyR1's padded layout, and cuts its batches into micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor
from torch.nn.functional import pad
from verl.protocol import DataProto
from verl.utils.seqlen_balancing import prepare_dynamic_batch

from orarl.models.passes.packing import TokenRow
from orarl.oracles.oracle import Oracle
from orarl.samples.sample import Sample
from orarl.training.rows import unpad_row
from orarl.training.runner import position_ids

ROW = "orarl_row"  # a column that numbers a batch's rows, so that they can be recognised in its micro-batches

Inputs = dict[str, Any]  # the columns of one micro-batch


def pad_rows(rows: Sequence[TokenRow], model_config: Any) -> DataProto:
    """Lay rows out as EasyR1 does, with the prompts padded on the left and the responses on the right."""
    prompt_width, width = max(len(row.prompt) for row in rows), max(len(row.response) for row in rows)

    def stack(read: Callable[[TokenRow], Tensor]) -> Tensor:
        padded = [pad(read(row).cpu(), (prompt_width - len(row.prompt), width - len(row.response))) for row in rows]
        return torch.stack(padded)

    columns = {"input_ids": stack(lambda row: row.tokens), ROW: torch.arange(len(rows))}
    columns["responses"] = columns["input_ids"][:, -width:]
    columns["attention_mask"] = stack(lambda row: torch.ones_like(row.tokens))
    columns["position_ids"] = stack(lambda row: position_ids(row, model_config))
    media = np.array([row.media or {} for row in rows], object)
    return DataProto.from_dict(columns, {"multi_modal_inputs": media}).to(torch.cuda.current_device())


def read_rows(inputs: Inputs) -> list[TokenRow]:
    """Return the rows without their padding, on the device that they are on."""
    names, count = ("input_ids", "attention_mask", "position_ids"), len(inputs["input_ids"])
    prompt_width = inputs["input_ids"].shape[1] - inputs["responses"].shape[1]
    media = inputs.get("multi_modal_inputs", [None] * count)
    return [unpad_row({name: inputs[name][n] for name in names}, prompt_width, media[n]) for n in range(count)]


def split(data: DataProto, size: int, budget: int | None = None) -> Iterator[Inputs]:
    """Yield micro-batches of `size` rows or, given a budget, of about that many tokens."""
    if budget is None:
        parts = data.split(size)
    else:
        parts, _ = prepare_dynamic_batch(data, max(budget, data.batch["input_ids"].shape[1]))
    return ({**part.batch, **part.non_tensor_batch} for part in parts)


def token_budget(config: Any, size: int, rollout: Any) -> int | None:
    """With dynamic batching, EasyR1 reads a micro-batch's size as the tokens of that many rows of the full length."""
    return size * (rollout.prompt_length + rollout.response_length) if config.dynamic_batching else None


def response_mask(inputs: Inputs) -> Tensor:
    return inputs["attention_mask"][:, -inputs["responses"].shape[1] :].bool()


def response_places(inputs: Inputs, is_packed: bool) -> Tensor:
    """Return the positions that predict response tokens, in the model's rows laid end to end.

    With `.` for padding, the rows `. a b x y` and `c d e z .` give [2, 3, 7], or [1, 2, 6] once they are packed.
    """
    is_token = inputs["attention_mask"].bool()
    predicts = pad(response_mask(inputs), (is_token.shape[1] - inputs["responses"].shape[1] - 1, 1))
    return (predicts[is_token] if is_packed else predicts.flatten()).nonzero()[:, 0]


def reshard(module: Any) -> None:
    """FSDP leaves its root whole after a pass that has no backward half."""
    if torch.distributed.get_world_size() > 1:
        module._handle.reshard(True)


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
