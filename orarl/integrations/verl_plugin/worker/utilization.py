"""Counts the operations that the fast paths really compute, for a true `perf/mfu`. verl counts every row whole."""

from collections.abc import Sequence
from typing import Any

from orarl.config import SpeedSettings
from orarl.models.passes.packing import TokenRow, find_firsts


def count_teraflops(counter: Any, rows: Sequence[TokenRow], speed: SpeedSettings) -> float:
    """Count a forward and a backward pass by the formulas of `counter`, which is verl's for the model."""

    def count(lengths: list[int], media: Sequence[TokenRow] = ()) -> float:
        images = [int(size) for row in media for size in (row.media or {}).get("images_seqlens", ())]
        return float(counter.estimate_flops(lengths, 1.0, images_seqlens=images or None)[0])

    distinct, prompts, repeats = list(rows), list(rows), []
    if speed.shared_prompt:
        firsts = find_firsts(rows)
        distinct = [row for number, row in enumerate(rows) if firsts[number].response == number]
        prompts = [row for number, row in enumerate(rows) if firsts[number].prompt == number]
        repeats = [len(row.prompt) for n, row in enumerate(rows) if firsts[n].response == n != firsts[n].prompt]
    total = count([len(row.prompt) + len(row.response) for row in distinct], prompts) - count(repeats)
    if total and (speed.shared_prompt or speed.response_logits):  # verl counts 0 for a model that it does not know.
        text = counter.config.get_text_config()
        total -= 6e-12 * text.vocab_size * text.hidden_size * sum(len(row.prompt) for row in prompts)  # their logits
    return total
