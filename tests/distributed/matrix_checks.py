"""The pairwise matrix: a check for each cell. MATRIX_SEED draws another."""

import functools
import os

from tests.distributed.cells import Cell, assert_cell
from tests.distributed.pairs import cover_pairs

EITHER = (False, True)
FACTORS = {
    "engine": ("fsdp", "fsdp2"),
    "precision": ("fp32", "bf16"),
    "packed": EITHER,
    "lora": ("none", "layers", "head"),
    "kl": EITHER,
    "teacher": ("none", "opd", "anchored"),
    "demonstrations": EITHER,
    "family": (
        *("llama", "qwen3_moe", "qwen3_next", "gemma2", "gemma3_text", "gpt_oss"),
        *("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"),
    ),
    "fused": EITHER,
    "sequence_ranks": (1, 2),
    "ranks": (1, 2, 4),
    "tied": EITHER,
    "memory": ("none", "checkpointing", "offload", "whole_weights"),
    "micro_batch": ("one", "whole", "dynamic"),
    "self_check": EITHER,
}


def is_possible(values):
    cell = Cell(**values)
    if cell.sequence_ranks > 1 and (cell.ranks == 1 or not cell.packed):  # verl refuses these
        return False
    if cell.sequence_ranks > 1 and cell.family == "gpt_oss":  # verl does not share out the heads' sinks
        return False
    if cell.sequence_ranks > 1 and cell.family in ("qwen3_next", "qwen3_5", "qwen3_5_moe"):  # we refuse the rest
        return False
    return not (cell.teacher == "anchored" and (cell.fused or cell.sequence_ranks > 1))


CELLS = [Cell(**values) for values in cover_pairs(FACTORS, is_possible, int(os.environ.get("MATRIX_SEED", 0)))]
for number, cell in enumerate(CELLS):
    check = globals()[f"check_{number:02}_{cell.family}_{cell.engine}_{cell.precision}"] = functools.partial(
        assert_cell, cell=cell
    )
    check.ranks = cell.ranks
