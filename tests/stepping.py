"""Makes a driver's step from scores, without a host."""

from types import SimpleNamespace

import numpy as np
import torch
from verl.utils import seqlen_balancing

from orarl.config import read_settings
from orarl.models.passes.packing import TokenRow
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Oracle
from orarl.rewards.reward_function import RewardFunction
from orarl.training.demonstration_stream import DemonstrationStream, Encoder
from orarl.training.oracle_memory import OracleMemory
from orarl.training.placement import Dealer, Split
from orarl.training.planning import split_into_updates
from orarl.training.prompt_builder import PromptBuilder
from orarl.training.rows import Prompt, RowKind, ScoredRows
from orarl.training.run import TrainingRun
from orarl.training.step import after_passes, before_passes
from tests.tiny_model import END, make_tokenizer


def make_encoder(max_tokens=10):
    return Encoder(SimpleNamespace(tokenizer=make_tokenizer(), generation_config=None), {}, max_tokens)


def standardise(scores, mask, groups):
    """GRPO's estimator, with the signature that both hosts give it."""
    advantages = torch.zeros_like(scores)
    for group in set(groups):
        members = scores[groups == group]
        advantages[groups == group] = (members - members.mean()) / (members.std() + 1e-6)
    return advantages, advantages


def make_run(section=None, **options):
    settings = read_settings(section)
    stream = DemonstrationStream(settings.objective.offline, make_encoder(), 1, None)
    memory = OracleMemory(settings, make_tokenizer(), frozenset({END}), 99)
    options = {"prompts_per_update": 99, "grpo": standardise, "memory": memory} | options
    return TrainingRun(settings=settings, demonstrations=stream, folder="", **options)


def take_step(run, number, prompts, columns, responses, kl=None):
    """`columns` are those of `ScoredRows`, up to its lengths. Three ranks get the rows."""
    tokens = [TokenRow(torch.tensor([2]), torch.tensor(response)) for response in responses]
    scored, metrics = (
        ScoredRows(prompts, *columns, np.ones(len(tokens), int), lambda rows: [tokens[n] for n in rows]),
        {},
    )
    step = before_passes(run, number, scored, metrics)
    update = after_passes(run, step, Dealer(seqlen_balancing, Split(3), balances=False, shares_prompts=False), kl)
    return SimpleNamespace(
        **vars(update),
        screened=step.screened,
        metrics=metrics,
        advantages=update.plan.advantage_of_row,
        updates=split_into_updates(run, step.screened, update.plan),
    )


def make_step(*groups, ranges=None, number=1, section=None, kl=None, **run):
    """Each group is its rollouts' scores and its oracle's, which is None if that row never came back."""
    ranges = ranges or [(0, 1)] * len(groups)
    prompts = [Prompt(Oracle(f"sample {n}", OracleText("a", "a test"), [5]), r) for n, r in enumerate(ranges)]
    rows = [(group, RowKind.SAMPLED, score) for group, (scores, _) in enumerate(groups) for score in scores]
    rows += [(group, RowKind.ORACLE, score) for group, (_, score) in enumerate(groups) if score is not None]
    prompt_of_row, kinds, scores = zip(*rows, strict=True)
    columns = np.array(prompt_of_row), kinds, np.array(scores, float), np.ones(len(rows), int)
    return take_step(make_run(section, **run), number, prompts, columns, [[END]] * len(rows), kl)


def ends_in_the_answer(solution_str, ground_truth, **_):
    return float(solution_str.endswith(ground_truth))


class Driver:
    """Takes samples and written-down rollouts through a run's steps, as a host's adapter does."""

    def __init__(self, section=None, after_prompt="", reward=ends_in_the_answer):
        self._tokenizer, self._reward, self._steps = make_tokenizer(), RewardFunction(reward), 0
        self._tokenizer.chat_template += after_prompt + "{{ '' }}"
        model = SimpleNamespace(tokenizer=self._tokenizer, generation_config=None)
        options = {"max_tokens": 99, "template_options": {}, "uses_oracles": True, "teacher": None}
        self._builder = PromptBuilder(read_settings(section), model, self._reward, **options)
        self.memory = self._builder.memory
        self._run = make_run(section, memory=self.memory)

    def build(self, sample):
        return self._builder.build(sample | {"raw_prompt": sample["prompt"]})

    def allot(self, samples, budget):
        return self._builder.allot([sample | {"raw_prompt": sample["prompt"]} for sample in samples], budget)

    def step(self, *groups, ends=True, loses_oracles=False):
        """Each group is a sample and its rollouts' texts. Its rows are those, followed by its oracle."""
        prompts, rows = [self.build(sample) for sample, _ in groups], []
        for number, (_, texts) in enumerate(groups):
            end = [END] if ends else []
            rows += [(number, RowKind.SAMPLED, self._tokenizer.encode(text) + end) for text in texts]
            if (oracle := prompts[number].oracle.token_ids) and not loses_oracles:
                rows.append((number, RowKind.ORACLE, oracle))
        numbers, kinds, responses = zip(*rows, strict=True)
        texts = self._tokenizer.batch_decode(list(responses), skip_special_tokens=True)
        scores = [self._reward.score(groups[number][0], text) for number, text in zip(numbers, texts, strict=True)]
        lengths = [50 + len(response) for response in responses]
        self._steps += 1
        columns = np.array(numbers), kinds, np.array(scores), np.array(lengths)
        return take_step(self._run, self._steps, prompts, columns, responses)
