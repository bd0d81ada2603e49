"""Batched sampling from a transformers model.

`model.generate` is not used: it has one random stream for the batch, keeps computing finished rows, computes a
prompt once for each of its rollouts, and mixes the model's own generation config into the settings.
"""

import copy
import functools
import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

# The tensors of each kind of cache layer that can join others.
_STATES = {"DynamicLayer": ("keys", "values"), "LinearAttentionLayer": ("conv_states", "recurrent_states")}
_PROMPTS_REMEMBERED = 32  # for rollouts that arrive after others of their group have begun


@dataclass(frozen=True)
class Media:
    digest: int  # of the prompt and its pixels
    inputs: dict[str, Tensor] = field(compare=False)  # for the model
    positions: Tensor = field(compare=False)  # (3, tokens): time, height and width


@dataclass(frozen=True, eq=False)
class Contexts:
    """What a model has read of each row that it is answering. A prompt is read once, however many rows it has."""

    logits: Tensor  # (rows, vocabulary), for the next token
    cache: Any
    mask: Tensor  # (rows, tokens), 0 on the padding at the left
    last: Tensor  # (rows,) the latest position. An image takes fewer positions than tokens.

    @classmethod
    def read(cls, model: Any, prompt: Sequence[int], media: Media | None) -> "Contexts":
        positions = torch.arange(len(prompt))[None] if media is None else media.positions[:, None]
        mask = torch.ones(1, len(prompt), dtype=torch.long)
        inputs = {} if media is None else media.inputs
        logits, cache = _forward(model, torch.tensor([prompt]), mask, positions, None, **inputs)
        return cls(logits, cache, mask, positions.max()[None])

    @classmethod
    def join(cls, parts: Sequence["Contexts"]) -> "Contexts":
        """Return one batch of all parts, padded at the left. If there are several, each must be `joinable`."""
        if len(parts) == 1:
            return parts[0]
        width = max(part.mask.shape[1] for part in parts)
        cache = _copy(parts[0].cache)
        for layer, *others in zip(cache.layers, *(part.cache.layers for part in parts), strict=True):
            for name in _STATES[type(layer).__name__]:
                states = [getattr(other, name) for other in others]
                if name in ("keys", "values"):
                    states = [pad(each, (0, 0, width - each.shape[2], 0)) for each in states]
                setattr(layer, name, torch.cat(states))
        mask = torch.cat([pad(part.mask, (width - part.mask.shape[1], 0)) for part in parts])
        return cls(torch.cat([part.logits for part in parts]), cache, mask, torch.cat([part.last for part in parts]))

    @property
    def joinable(self) -> bool:
        """Return whether the cache can join others in a batch, which one with a sliding window cannot."""
        names = ((layer, _STATES.get(type(layer).__name__)) for layer in self.cache.layers)
        return all(own and all(getattr(layer, name) is not None for name in own) for layer, own in names)

    def take(self, rows: list[int]) -> "Contexts":
        """Return the contexts of these rows, which may repeat, and leave this object unchanged."""
        cache = _copy(self.cache) if self.joinable else copy.deepcopy(self.cache)
        cache.reorder_cache(torch.tensor(rows))
        return Contexts(self.logits[rows], cache, self.mask[rows], self.last[rows])

    def extend(self, model: Any, tokens: Tensor) -> "Contexts":
        """Return the contexts after one more token for each row. This object must not be used again."""
        mask = pad(self.mask, (0, 1), value=1)
        last = self.last + 1
        logits, _ = _forward(model, tokens[:, None], mask, last[:, None], self.cache)
        return replace(self, logits=logits, mask=mask, last=last)


def _copy(cache: Any) -> Any:
    """Copy a cache without its tensors. The caller must replace each of them."""
    copied = copy.copy(cache)
    copied.layers = [copy.copy(layer) for layer in cache.layers]
    return copied


def _forward(
    model: Any, tokens: Tensor, mask: Tensor, positions: Tensor, cache: Any, **media: Tensor
) -> tuple[Tensor, Any]:
    options = {"past_key_values": cache, "use_cache": True, "logits_to_keep": 1}
    output = model(tokens, attention_mask=mask, position_ids=positions, **options, **media)
    return output.logits[:, -1].float(), output.past_key_values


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
class Request:
    prompt_ids: tuple[int, ...]
    max_tokens: int
    seed: int
    media: Media | None = None

    @property
    def prompt(self) -> tuple[tuple[int, ...], Media | None]:
        return self.prompt_ids, self.media


@dataclass(eq=False)
class Response:
    """A response in progress. Its tokens depend on its request's seed, and not on the rest of the batch."""

    request: Request
    settings: Sampling
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.stream = random.Random(self.request.seed)

    @property
    def is_done(self) -> bool:
        return self.token_ids[-1] in self.settings.stop_ids or len(self.token_ids) >= self.request.max_tokens


class Sampler:
    """A batch that requests join between two tokens, so that it never waits for any. It serves one set of weights."""

    def __init__(self, model: Any, most_rows: int) -> None:
        self._model, self._most_rows = model, most_rows
        self._read = functools.lru_cache(_PROMPTS_REMEMBERED)(functools.partial(Contexts.read, model))
        self.waiting: list[Response] = []  # another thread may append to it
        self.running: list[Response] = []
        self._contexts: list[Contexts] = []  # for the running responses

    @torch.inference_mode()
    def advance(self) -> list[Response]:
        """Sample one token for each running row, and return the responses that this finishes."""
        while self._admit():  # more may have arrived while a prompt was read
            pass
        contexts = Contexts.join(self._contexts)
        rows = self.running
        seen = [itertools.chain(row.request.prompt_ids, row.token_ids) for row in rows]
        chosen, log_probs = _choose(contexts.logits, seen, [row.stream.random() for row in rows], rows[0].settings)
        for row, token, log_prob in zip(rows, chosen.tolist(), log_probs.tolist(), strict=True):
            row.token_ids.append(token)
            row.log_probs.append(log_prob)

        self._contexts = []
        if places := [place for place, row in enumerate(rows) if not row.is_done]:
            contexts = contexts if len(places) == len(rows) else contexts.take(places)
            self._contexts = [contexts.extend(self._model, chosen[places])]
        self.running = [rows[place] for place in places]
        return [row for row in rows if row.is_done]

    def _admit(self) -> bool:
        """Start the waiting rows of the first prompt in the queue, and return whether they could join the batch."""
        room = self._most_rows - len(self.running)
        if not (room and self.waiting):
            return False
        first = self.waiting[0]
        if self.running and not (first.settings == self.running[0].settings and self._contexts[0].joinable):
            return False
        contexts = self._read(*first.request.prompt)
        rows = [
            row for row in self.waiting if (row.settings, row.request.prompt) == (first.settings, first.request.prompt)
        ]
        for row in rows[:room]:
            self.waiting.remove(row)
            self.running.append(row)
        self._contexts.append(contexts.take([0] * len(rows[:room])))
        return True


def sample(model: Any, requests: Sequence[Request], settings: Sampling) -> list[Response]:
    sampler = Sampler(model, len(requests))
    responses = [Response(request, settings) for request in requests]
    sampler.waiting += responses
    while sampler.waiting or sampler.running:
        sampler.advance()
    return responses


def _choose(
    logits: Tensor, seen: Sequence[Iterable[int]], draws: Sequence[float], settings: Sampling
) -> tuple[Tensor, Tensor]:
    """Return each row's next token and its log-probability. The `draws` are uniform in [0, 1)."""
    if logits.isnan().any():
        raise FloatingPointError("The model's logits hold NaN, so its weights have diverged. Lower the learning rate.")
    logits[:, list(settings.banned_ids)] = -torch.inf
    scores = logits
    if settings.repetition_penalty != 1:
        penalize = RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty))
        scores = torch.cat(
            [penalize(torch.tensor([list(ids)]), row[None]) for ids, row in zip(seen, scores, strict=True)]
        )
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
