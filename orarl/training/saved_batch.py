"""The file in which a rank saves the rows of an update that was not finite, so that a user can compute them again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from orarl.training.rows import RowKind
from orarl.training.runner import Batch, position_ids

FORMAT = 1
SAVED_COLUMNS = ("response_mask", "advantages", "old_log_probs", "ref_log_prob", "rollout_is_weights")


def save_batch(folder: Path, batches: Sequence[Batch], step: int, model_config: Any) -> str:
    """Write this rank's rows, and return a sentence that says where they are. All ranks call this."""
    rows = [
        _describe_row(batch, place, model_config)
        for batch in batches
        for place, row in enumerate(batch.rows)
        if row.kind is not RowKind.PADDING
    ]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({"format": FORMAT, "step": step, "rows": rows}, folder / f"rank_{dist.get_rank()}.pt")
        outcome = f"Its batch is saved in {folder}."
    except (OSError, RuntimeError) as error:  # a full disk must not hide the cause, or leave other ranks waiting
        outcome = f"Its batch could not be saved in {folder}: {error}."
    dist.barrier()  # the first rank that raises ends all of them, so each waits until all have written
    return outcome


def _describe_row(batch: Batch, place: int, model_config: Any) -> dict[str, Any]:
    row = batch.rows[place]
    tensors = {name: column[place][: row.length] for name, column in batch.columns.items()}
    tensors |= {"prompt": row.tokens.prompt, "response": row.tokens.response}
    positions = row.tokens.positions
    tensors["position_ids"] = position_ids(row.tokens, model_config) if positions is None else positions
    if row.teacher is not None:
        tensors |= {"teacher_log_probs": row.teacher.log_probs, "teacher_likeliest": row.teacher.likeliest}
    described = {
        "sample": row.note.name,
        "is_oracle": row.kind is RowKind.ORACLE,
        "temperature": batch.temperature,
        "teacher_prompt": row.as_the_teacher_reads().prompt.tolist() if row.note.teacher_prompt else None,
        "multi_modal_inputs": dict(row.tokens.media or {}),
    }
    if row.kind is RowKind.DEMONSTRATION:
        described["weight"] = row.weight
    return described | {name: tensor.cpu().clone() for name, tensor in tensors.items()}
