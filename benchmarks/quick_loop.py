"""Trains in one process, without verl or Ray, so that settings can be tuned in seconds.

The oracles, the rounds and the plan are the plugin's own. The sampler, the loss and the optimizer stand in for verl's
at its defaults.
"""

import copy
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas
import torch
import yaml
from learning_inputs import TASKS, write_inputs
from torch import Tensor
from toy_tasks import compute_score
from transformers import AutoModelForCausalLM, AutoTokenizer

from orarl.algorithm.groups import Groups, Ints
from orarl.config import EPS, read_settings
from orarl.data.samples import Sample
from orarl.models.turns import encode_prompt, find_stop_ids
from orarl.rewards.reward_function import RewardFunction
from orarl.training.demonstration_stream import DemonstrationStream, Encoder
from orarl.training.prompt_builder import PromptBuilder
from orarl.training.rounds import Rounds
from orarl.training.rows import Prompt, RowKind, ScoredRows
from orarl.training.run import TrainingRun
from orarl.training.step import Step

AUTO = yaml.safe_load((Path(__file__).parents[1] / "configs/orarl/auto.yaml").read_text())["algorithm"]["orarl"]
# Each method's `algorithm.orarl`. The last is a variant of `auto`, which only this loop runs.
SECTIONS: dict[str, dict[str, Any] | None] = {"grpo": None, "sft": {"advantages": "sft"}, "orarl": {}, "auto": AUTO}
SECTIONS["auto_stuck"] = AUTO | {"oracle_boost": 1.0, "boost_weight": "stuck"}
ROLLOUTS = 8
_REWARD = RewardFunction(compute_score)


class _Row(NamedTuple):
    group: int
    kind: RowKind
    response: list[int]


class QuickLoop:
    def __init__(self, name: str) -> None:
        self._task = TASKS[name]
        folder, path = write_inputs(name)
        self.start = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        self._tokenizer = AutoTokenizer.from_pretrained(path)
        self._stop_ids = find_stop_ids(self._tokenizer, self.start.generation_config)
        self._train, self._validation = (self._read(folder / f"{part}.parquet") for part in ("train", "validation"))

    def train(self, start: Any, section: Mapping[str, Any] | None, rate: float, seed: int) -> Iterator[Any]:
        """Yield the model after each step. `section` is `algorithm.orarl`, or None for GRPO."""
        torch.manual_seed(seed)
        model, settings, size = copy.deepcopy(start), read_settings(section), self._task.prompts_per_step
        optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.01, fused=True)
        described = SimpleNamespace(tokenizer=self._tokenizer, generation_config=model.generation_config)
        limit, uses_oracles = self._task.response_tokens, section is not None
        builder = PromptBuilder(
            settings, described, _REWARD, max_tokens=limit, template_options={}, uses_oracles=uses_oracles, teacher=None
        )
        run = TrainingRun(
            settings=settings,
            demonstrations=DemonstrationStream(settings.objective.offline, Encoder(described, {}, limit), size, None),
            prompts_per_update=size,
            nonfinite_folder="",
            memory=builder.memory,
            grpo=_standardise,
            uses_oracles=uses_oracles,
        )
        rng = random.Random(seed)
        epochs = itertools.chain.from_iterable(rng.sample(self._train, len(self._train)) for _ in itertools.count())
        rollouts = 1 if settings.method.advantages == "sft" else ROLLOUTS
        for number in itertools.count(1):
            samples = list(itertools.islice(epochs, size))
            prompts = [builder.build(sample) for sample in samples]
            rows = self._sample_rounds(model, samples, prompts, Rounds(settings.sampling, rollouts, prompts))
            rows += [_Row(n, RowKind.ORACLE, p.oracle.token_ids) for n, p in enumerate(prompts) if p.oracle.token_ids]
            self._update(model, optimizer, samples, rows, self._plan(run, number, samples, prompts, rows))
            yield model

    def validate(self, model: Any) -> float:
        responses = self._generate(model, self._validation, is_greedy=True)
        return fmean(map(self._score, self._validation, responses))

    def _read(self, path: Path) -> list[Sample]:
        rows = pandas.read_parquet(path).to_dict("records")
        return [
            {**row, "raw_prompt": list(row["prompt"]), "tokens": encode_prompt(self._tokenizer, row["prompt"], {}, "")}
            for row in rows
        ]

    def _score(self, sample: Sample, response: list[int]) -> float:
        return _REWARD.score(sample, self._tokenizer.decode(response, skip_special_tokens=True))

    def _sample_rounds(self, model: Any, samples: list[Sample], prompts: list[Prompt], rounds: Rounds) -> list[_Row]:
        rows, groups = [], list(range(len(prompts)))
        while groups:
            responses = iter(self._generate(model, [samples[group] for group in groups for _ in range(rounds.size)]))
            for group in groups:
                own = list(itertools.islice(responses, rounds.size))
                rounds.end(group, [self._score(samples[group], response) for response in own])
                rows += [_Row(group, RowKind.SAMPLED, response) for response in own]
            groups = rounds.begin_next()
        return rows

    def _plan(
        self, run: TrainingRun, number: int, samples: list[Sample], prompts: list[Prompt], rows: list[_Row]
    ) -> Step:
        scored = ScoredRows(
            prompts,
            np.array([row.group for row in rows]),
            [row.kind for row in rows],
            np.array([self._score(samples[row.group], row.response) for row in rows]),
            np.array([len(row.response) for row in rows]),
            lambda numbers: [rows[row].response for row in numbers],
        )
        return Step(run, number, scored, {})

    def _update(self, model: Any, optimizer: Any, samples: list[Sample], rows: list[_Row], step: Step) -> None:
        """Take verl's default loss at a ratio of 1. Equal rows are computed once, with their advantages added up."""
        weights: dict[tuple[int, tuple[int, ...]], float] = {}
        for number, advantage in zip(step.plan.keep, step.plan.advantages, strict=True):
            key = rows[number].group, tuple(rows[number].response)
            weights[key] = weights.get(key, 0.0) + advantage
        if not (weights := {key: weight for key, weight in weights.items() if weight}):
            return
        width = max(len(response) for _, response in weights)
        responses = torch.tensor([[*response, *[-1] * (width - len(response))] for _, response in weights])
        cache, first_logits, mask = _read_prompts(model, [samples[group] for group, _ in weights])
        logits = first_logits[:, None]
        if width > 1:
            mask = torch.cat([mask, torch.ones_like(responses[:, 1:])], 1)
            later = model(responses.clamp(min=0)[:, :-1], attention_mask=mask, past_key_values=cache)
            logits = torch.cat([logits, later.logits], 1)
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), responses, ignore_index=-1, reduction="none")
        count = sum(len(rows[number].response) for number in step.plan.keep)
        optimizer.zero_grad()
        (losses.sum(1) @ torch.tensor(list(weights.values())).float() / count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    @torch.inference_mode()
    def _generate(self, model: Any, samples: Sequence[Sample], is_greedy: bool = False) -> list[list[int]]:
        cache, logits, mask = _read_prompts(model, samples)
        responses: list[list[int]] = [[] for _ in samples]
        running = set(range(len(samples)))
        for place in range(1, self._task.response_tokens + 1):
            chosen = logits.argmax(-1, keepdim=True) if is_greedy else torch.multinomial(logits.softmax(-1), 1)
            for number, [token] in enumerate(chosen.tolist()):
                if number in running:
                    responses[number].append(token)
                    if token in self._stop_ids:
                        running.remove(number)
            if not running or place == self._task.response_tokens:
                break
            mask = torch.cat([mask, torch.ones_like(chosen)], 1)
            logits = model(chosen, attention_mask=mask, past_key_values=cache).logits[:, -1]
        return responses


def _read_prompts(model: Any, samples: Sequence[Sample]) -> tuple[Any, Tensor, Tensor]:
    """Return each sample's cache, last logits and attention mask. A prompt that occurs several times is read once."""
    distinct = {prompt: n for n, prompt in enumerate(dict.fromkeys(tuple(sample["tokens"]) for sample in samples))}
    copies = torch.tensor([distinct[tuple(sample["tokens"])] for sample in samples])
    tokens, mask = _pad_left(list(map(list, distinct)))
    output = model(tokens, attention_mask=mask, logits_to_keep=1, use_cache=True)
    output.past_key_values.batch_select_indices(copies)
    return output.past_key_values, output.logits[copies, -1], mask[copies]


def _pad_left(prompts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    width = max(map(len, prompts))
    tokens = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
    return tokens.clamp(min=0), (tokens >= 0).long()


def _standardise(scores: Tensor, mask: Tensor, group_of_row: Ints) -> tuple[Tensor, Tensor]:
    groups, values = Groups.from_rows(group_of_row, np.zeros(len(scores))), scores[:, 0].double().numpy()
    advantages = torch.tensor(groups.centre(values) / (groups.sd(values) + EPS)[groups.of_row])[:, None]
    return advantages, advantages
