"""Batched sampling from a transformers model.

`model.generate` is not used: it has one random stream for the batch, keeps computing finished rows, computes a
prompt once for each of its rollouts, and mixes the model's own generation config into the settings.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class Sampling:
    """The settings that a batch shares, with vLLM's meanings."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = -1  # below 1 is off
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    banned_ids: tuple[int, ...] = ()  # the placeholders of images and videos
    raw_logprobs: bool = False  # report the model's own log-probs, not those sampled from


@dataclass(frozen=True)
class Media:
    digest: int  # of the prompt and its pixels
    inputs: dict[str, Tensor] = field(compare=False)  # for the model, each to be joined with other prompts'
    positions: Tensor = field(compare=False)  # (3, tokens): time, height and width


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    max_tokens: int
    seed: int
    media: Media | None = None


@dataclass
class Response:
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


@torch.inference_mode()
def sample(model: Any, requests: Sequence[Request], settings: Sampling) -> list[Response]:
    """Answer each request. Its tokens depend on its own seed, and not on the rest of the batch."""
    prompts = list(dict.fromkeys((request.prompt_ids, request.media) for request in requests))
    tokens, mask, positions, inputs = _pad(prompts)

    responses = [Response() for _ in requests]
    streams = [random.Random(request.seed) for request in requests]
    running = list(range(len(requests)))
    logits, cache = _forward(model, tokens, mask, positions, None, **inputs)
    last = positions.amax(-1).reshape(-1, len(prompts)).amax(0)  # an image takes fewer positions than tokens
    rows = [prompts.index((r.prompt_ids, r.media)) for r in requests]  # where each running request is in the cache
    logits = logits[rows]
    while True:
        seen = [(*requests[number].prompt_ids, *responses[number].token_ids) for number in running]
        chosen, log_probs = _choose(logits, seen, [streams[number].random() for number in running], settings)
        unfinished = []
        for place, (number, token) in enumerate(zip(running, chosen.tolist(), strict=True)):
            responses[number].token_ids.append(token)
            responses[number].log_probs.append(log_probs[place].item())
            if token not in settings.stop_ids and len(responses[number].token_ids) < requests[number].max_tokens:
                unfinished.append(place)
        if not unfinished:
            return responses

        running, rows = [running[place] for place in unfinished], [rows[place] for place in unfinished]
        if rows != list(range(len(mask))):
            cache.reorder_cache(torch.tensor(rows))
        mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
        last = last[rows] + 1
        logits, cache = _forward(model, chosen[unfinished].unsqueeze(1), mask, last.unsqueeze(1), cache)
        rows = list(range(len(running)))


def _pad(prompts: Sequence[tuple[tuple[int, ...], Media | None]]) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
    """On the left. Returns the tokens, their mask and positions, and the model's inputs for the media."""
    width = max(len(ids) for ids, _ in prompts)
    tokens = torch.tensor([[0] * (width - len(ids)) + list(ids) for ids, _ in prompts])
    mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids, _ in prompts])
    positions, inputs = (mask.cumsum(1) - 1).clamp(min=0), defaultdict(list)
    for row, (ids, media) in enumerate(prompts):
        if media is not None:
            positions = positions if positions.dim() == 3 else positions.repeat(3, 1, 1)
            positions[:, row, width - len(ids) :] = media.positions
            for name, value in media.inputs.items():
                inputs[name].append(value)
    return tokens, mask, positions, {name: torch.cat(values) for name, values in inputs.items()}


def _forward(
    model: Any, tokens: Tensor, mask: Tensor, positions: Tensor, cache: Any, **media: Tensor
) -> tuple[Tensor, Any]:
    options = {"past_key_values": cache, "use_cache": True, "logits_to_keep": 1}
    output = model(tokens, attention_mask=mask, position_ids=positions, **options, **media)
    return output.logits[:, -1].float(), output.past_key_values


def _choose(
    logits: Tensor, seen: Sequence[Sequence[int]], draws: Sequence[float], settings: Sampling
) -> tuple[Tensor, Tensor]:
    """Each row's next token and its log-probability; `draws` are uniform in [0, 1)."""
    if logits.isnan().any():
        raise FloatingPointError("The model's logits hold NaN, so its weights have diverged. Lower the learning rate.")
    logits[:, list(settings.banned_ids)] = -torch.inf
    scores = logits
    if settings.repetition_penalty != 1:
        penalize = RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty))
        scores = torch.cat([penalize(torch.tensor([ids]), row[None]) for ids, row in zip(seen, scores, strict=True)])
    if settings.temperature == 0:
        chosen = scores.argmax(-1, keepdim=True)
    else:
        scores = TemperatureLogitsWarper(float(settings.temperature))(None, scores)
        if settings.top_k > 0:
            scores = TopKLogitsWarper(settings.top_k)(None, scores)
        if settings.top_p < 1:
            scores = TopPLogitsWarper(settings.top_p)(None, scores)
        cumulative = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
        targets = torch.tensor(draws, dtype=torch.float64).unsqueeze(1) * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, targets, right=True)
    log_probs = (logits if settings.raw_logprobs else scores).log_softmax(-1).gather(1, chosen)
    return chosen.squeeze(1), log_probs.squeeze(1)
