"""Trains in one process, without verl or Ray, so that settings can be tuned quickly.

The first stage, the oracles, the number of rollouts and the plan are the plugin's own.
"""

import copy
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas
import torch
import yaml
from learning_inputs import OUT, TASKS, write_inputs
from quick_model import QuickModel, Tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

from orarl.algorithm.groups import Groups, Ints
from orarl.config import EPS, read_settings
from orarl.models.passes.packing import TokenRow
from orarl.models.turns import encode_prompt, find_stop_ids
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.sample import Sample
from orarl.training.demonstration_stream import DemonstrationStream, EncodedDemonstration, Encoder
from orarl.training.imitation.host import Host, Replayed, Reply, RunFacts
from orarl.training.imitation.stage import FirstStage
from orarl.training.instructions import Instructions
from orarl.training.prompt_builder import PromptBuilder
from orarl.training.rows import Prompt, RowKind, ScoredRows
from orarl.training.run import Pace, TrainingRun
from orarl.training.run_record import RunRecord, name_method
from orarl.training.step import before_passes

AUTO = yaml.safe_load((Path(__file__).parents[1] / "configs/orarl/auto.yaml").read_text())["algorithm"]["orarl"]
ROLLOUTS = 8
_ENDLESS = 1_000_000  # steps, in a run with a time limit


class Row(NamedTuple):
    group: int
    kind: RowKind
    response: list[int]
    given: int = 0  # This many of its first tokens were not sampled, and get no loss.


class Inputs:
    """A task's data and its starting model."""

    def __init__(self, name: str, data: Path | None = None) -> None:
        self.task = TASKS[name]
        folder, path = write_inputs(name, data)
        self.start = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.reward = RewardFunction(self.task.rewards.compute_score)
        self.train, self.validation = (self._read(folder / f"{part}.parquet") for part in ("train", "validation"))

    def score(self, sample: Sample, response: Sequence[int]) -> float:
        return self.reward.score(sample, self.tokenizer.decode(response, skip_special_tokens=True))

    def _read(self, path: Path) -> list[Sample]:
        rows = pandas.read_parquet(path).to_dict("records")
        prompts = [tuple(encode_prompt(self.tokenizer, row["prompt"], {}, "")) for row in rows]
        return [{**row, "raw_prompt": list(row["prompt"]), "tokens": p} for row, p in zip(rows, prompts, strict=True)]


class QuickRun(Host):
    """One run. Its constructor runs the first stage, so that `finish` can try several rates for RL after it."""

    def __init__(
        self, inputs: Inputs, section: Mapping[str, Any], uses_oracles: bool, seed: int, steps: int = 0
    ) -> None:
        """`section` is `algorithm.orarl`. Without `steps`, it must have a time limit."""
        torch.manual_seed(seed)
        self.inputs, task, settings = inputs, inputs.task, read_settings(section)
        size, limit, config = task.prompts_per_step, task.response_tokens, inputs.start.generation_config
        self.model = QuickModel(inputs.start, find_stop_ids(inputs.tokenizer, config), task.is_pretrained)
        described = SimpleNamespace(tokenizer=inputs.tokenizer, generation_config=config)
        self._builder = PromptBuilder(
            settings,
            described,
            inputs.reward,
            max_tokens=limit,
            template_options={},
            uses_oracles=uses_oracles,
            teacher=None,
        )
        self.run = TrainingRun(
            settings=settings,
            demonstrations=DemonstrationStream(settings.objective.offline, Encoder(described, {}, limit), size, None),
            prompts_per_update=size,
            folder="",
            memory=self._builder.memory,
            grpo=_standardise,
            uses_oracles=uses_oracles,
        )
        self.facts = RunFacts(
            steps=steps or _ENDLESS,
            prompts=size,
            rollouts=ROLLOUTS,
            rate=0,
            seed=seed,
            validates_every=0,
            saves_every=0,
            folder=OUT,
            model_config=inputs.start.config,
            uses_lora=False,
            ranks=1,
            record=RunRecord(
                method=name_method(settings, "orarl" if uses_oracles else "grpo"),
                experiment="",
                log=None,
                model="the tiny model",
                adapter=None,
                precision="float32",
                max_tokens=limit,
                template_options={},
            ),
            fast_paths="",
        )
        self.step, self._random = 0, random.Random(seed)
        self._waiting: list[Sample] = []
        self._has_steps = FirstStage(self.run, self._builder, self).run(may_resume=False)
        self._seconds = self.run.clock.seconds

    def finish(self, rate: float) -> float:
        """Go on with RL in a copy of this run, and return the validation reward at its end."""
        run = copy.deepcopy(self, {id(part): part for part in (self.inputs, self.inputs.tokenizer)})
        torch.manual_seed(self.facts.seed)
        run.run.clock.earlier, pace = self._seconds, Pace(self.facts.steps if self._has_steps else 0, 0)
        run.run.clock.start()
        while run.step < pace.last_step:
            run.step += 1
            run.take_step(rate)
            pace = run.run.clock.end_step(run.step, pace)
        return fmean(reply.score for reply in run.answer(self.inputs.validation) if reply is not None)

    def take_step(self, rate: float) -> None:
        new = self.read_next_step()
        prompts, counts = self._builder.allot(new, ROLLOUTS)
        samples = [*new, *(prompt.sample for prompt in prompts[len(new) :])]
        rows = self.sample(samples, np.repeat(np.arange(len(prompts)), counts).tolist())
        rows += [Row(n, RowKind.ORACLE, p.oracle.token_ids) for n, p in enumerate(prompts) if p.oracle.token_ids]
        scored = ScoredRows(
            prompts,
            np.array([row.group for row in rows]),
            [row.kind for row in rows],
            np.array([self.inputs.score(samples[row.group], row.response) for row in rows]),
            np.array([len(row.response) for row in rows]),
            np.zeros(len(rows), int),
            lambda numbers: [TokenRow(torch.empty(0), torch.tensor(rows[row].response)) for row in numbers],
        )
        plan = before_passes(self.run, self.step, scored, {}).plan
        assert plan is not None
        weights: dict[tuple[Tokens, Tokens], float] = defaultdict(float)  # Equal rows are computed once.
        for number, advantage in zip(plan.keep, plan.advantages, strict=True):
            group, _, response, given = rows[number]
            weights[(*samples[group]["tokens"], *response[:given]), tuple(response[given:])] += advantage
        self.model.update(weights, sum(len(rows[number].response) - rows[number].given for number in plan.keep), rate)

    def sample(self, samples: Sequence[Sample], groups: list[int]) -> list[Row]:
        limits = [self.inputs.task.response_tokens] * len(groups)
        responses = self.model.generate([samples[group]["tokens"] for group in groups], limits, is_greedy=False)
        return [Row(group, RowKind.SAMPLED, response) for group, response in zip(groups, responses, strict=True)]

    # What the first stage needs of its host.

    def list_sources(self) -> list[str]:
        return [sample["data_source"] for sample in self.inputs.train]

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        return [self.inputs.train[number] for number in numbers]

    def read_next_step(self) -> list[Sample]:
        if len(self._waiting) < self.facts.prompts:
            self._waiting = self._random.sample(self.inputs.train, len(self.inputs.train))
        return [self._waiting.pop() for _ in range(self.facts.prompts)]

    def answer(self, samples: Sequence[Sample]) -> list[Reply | None]:
        limits = [self.inputs.task.response_tokens] * len(samples)
        responses = self.model.generate([sample["tokens"] for sample in samples], limits, is_greedy=True)
        return list(map(Reply, map(self.inputs.score, samples, responses), responses))

    def replay(self, samples: Sequence[Sample], prompts: Sequence[Prompt]) -> list[Replayed]:
        pairs = [(sample, prompt.oracle.token_ids) for sample, prompt in zip(samples, prompts, strict=True)]
        rows = [EncodedDemonstration("", np.array(s["tokens"]), np.array(tokens), 1) for s, tokens in pairs]
        return list(map(Replayed, itertools.starmap(self.inputs.score, pairs), rows))

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, f"_{method.__name__}")(*args, **kwargs)

    def _update(self, instructions: Instructions, number: int) -> dict[str, float]:
        rows, rate = _as_tokens(instructions.demonstrations), instructions.rate or 0
        self.model.update({row: rows.count(row) for row in rows}, sum(len(response) for _, response in rows), rate)
        return {}

    def _measure(self, demonstrations: Sequence[EncodedDemonstration]) -> tuple[float, int]:
        rows = _as_tokens(demonstrations)
        return self.model.sum_losses(rows), sum(len(response) for _, response in rows)

    def _can_replace_reference(self) -> bool:
        return True

    def _keep_start(self) -> None:
        """The inputs hold the starting weights."""

    def _restore_start(self) -> None:
        self.model.model.load_state_dict(self.inputs.start.state_dict())

    def _begin_rl(self, replaces_reference: bool) -> bool:
        self.model.optimizer.state.clear()
        return False

    def log(self, metrics: dict[str, float]) -> None:
        """Only the reward at the end counts here."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("The quick loop neither saves nor validates on its way.")

    validate = save_step = save_actor = load_actor = _refuse


def _as_tokens(demonstrations: Sequence[EncodedDemonstration]) -> list[tuple[Tokens, Tokens]]:
    return [(tuple(row.prompt.tolist()), tuple(row.response.tolist())) for row in demonstrations]


def _standardise(scores: torch.Tensor, mask: torch.Tensor, group_of_row: Ints) -> tuple[torch.Tensor, torch.Tensor]:
    groups, values = Groups.from_rows(group_of_row, np.zeros(len(scores))), scores[:, 0].double().numpy()
    advantages = torch.tensor(groups.centre(values) / (groups.sd(values) + EPS)[groups.of_row])[:, None]
    return advantages, advantages
