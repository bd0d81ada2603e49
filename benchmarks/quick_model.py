"""A plain sampler and optimizer for the quick loop, which stand in for verl's at its defaults."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from hardware import computes_bfloat16
from torch import Tensor

Tokens = tuple[int, ...]
_PROMPTS_AT_ONCE = 4  # Prompts of a pretrained model differ in length, so more of them would be mostly padding.


class QuickModel:
    def __init__(self, model: Any, stop_ids: frozenset[int], is_pretrained: bool) -> None:
        self.model, self._stop_ids, self._is_pretrained = copy.deepcopy(model), stop_ids, is_pretrained
        self._uses_bfloat16 = is_pretrained and computes_bfloat16()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0.01, fused=True)

    def update(self, weights: Mapping[tuple[Tokens, Tokens], float], tokens: int, rate: float) -> None:
        """Take verl's default loss at a ratio of 1. `weights` has the advantage of each prompt and response."""
        self.optimizer.param_groups[0]["lr"] = rate
        for rows in self._split(list(weights)):
            (self.compute_losses(rows) @ torch.tensor([weights[row] for row in rows]).float() / tokens).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def sum_losses(self, rows: Sequence[tuple[Tokens, Tokens]]) -> float:
        return sum(self.compute_losses(part).sum().item() for part in self._split(rows))

    def compute_losses(self, rows: Sequence[tuple[Tokens, Tokens]]) -> Tensor:
        """Return the negative log-likelihood of each response."""
        width = max(len(response) for _, response in rows)
        responses = torch.tensor([[*response, *[-1] * (width - len(response))] for _, response in rows])
        with torch.autocast("cpu", torch.bfloat16) if self._uses_bfloat16 else contextlib.nullcontext():
            cache, first_logits, mask = _read_prompts(self.model, [prompt for prompt, _ in rows])
            logits = first_logits[:, None]
            if width > 1:
                mask = torch.cat([mask, torch.ones_like(responses[:, 1:])], 1)
                later = self.model(responses.clamp(min=0)[:, :-1], attention_mask=mask, past_key_values=cache)
                logits = torch.cat([logits, later.logits], 1)
        flat = logits.flatten(0, 1).float(), responses.flatten()
        return torch.nn.functional.cross_entropy(*flat, ignore_index=-1, reduction="none").view_as(responses).sum(1)

    @torch.inference_mode()
    def generate(self, prompts: Sequence[Tokens], limits: Sequence[int], is_greedy: bool) -> list[list[int]]:
        model = copy.deepcopy(self.model).bfloat16() if self._uses_bfloat16 else self.model
        cache, logits, mask = _read_prompts(model, prompts)
        responses: list[list[int]] = [[] for _ in prompts]
        running = list(range(len(prompts)))
        while True:
            if is_greedy:
                chosen = logits.argmax(-1, keepdim=True)
            else:
                sums = logits.float().softmax(-1).cumsum(-1)
                chosen = torch.searchsorted(sums, torch.rand(len(sums), 1) * sums[:, -1:])
            for number, [token] in zip(running, chosen.tolist(), strict=True):
                responses[number].append(token)
            goes_on = [responses[n][-1] not in self._stop_ids and len(responses[n]) < limits[n] for n in running]
            if not any(goes_on):
                return responses
            if not all(goes_on):
                places = torch.tensor(goes_on).nonzero()[:, 0]
                cache.batch_select_indices(places)
                running, chosen, mask = [running[place] for place in places], chosen[places], mask[places]
            mask = torch.cat([mask, torch.ones_like(chosen)], 1)
            logits = model(chosen, attention_mask=mask, past_key_values=cache).logits[:, -1]

    def _split(self, rows: Sequence[tuple[Tokens, Tokens]]) -> list[list[tuple[Tokens, Tokens]]]:
        prompts = sorted({prompt for prompt, _ in rows}, key=lambda prompt: (len(prompt), prompt))
        size = _PROMPTS_AT_ONCE if self._is_pretrained else len(prompts) + 1
        parts = [set(prompts[start : start + size]) for start in range(0, len(prompts), size)]
        return [[row for row in rows if row[0] in part] for part in parts]


def _read_prompts(model: Any, prompts: Sequence[Tokens]) -> tuple[Any, Tensor, Tensor]:
    """Return each prompt's cache, last logits and attention mask. A prompt that occurs several times is read once."""
    distinct = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
    copies, width = torch.tensor([distinct[prompt] for prompt in prompts]), max(map(len, prompts))
    tokens = torch.tensor([[-1] * (width - len(prompt)) + list(prompt) for prompt in distinct])
    mask = (tokens >= 0).long()
    output = model(tokens.clamp(min=0), attention_mask=mask, logits_to_keep=1, use_cache=True)
    output.past_key_values.batch_select_indices(copies)
    return output.past_key_values, output.logits[copies, -1], mask[copies]
