"""Makes a driver's step from scores, without a host."""

from types import SimpleNamespace

import numpy as np

from orarl.config import read_settings
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Oracle
from orarl.training.demonstration_stream import DemonstrationStream, Encoder
from orarl.training.rows import Prompt, RowKind, ScoredRows
from orarl.training.run import TrainingRun
from orarl.training.step import Step
from tests.tiny_model import make_tokenizer


def make_encoder(max_tokens=10):
    return Encoder(SimpleNamespace(tokenizer=make_tokenizer(), generation_config=None), {}, max_tokens)


def make_step(*groups, ranges=None, number=1, section=None, **run):
    """Each group is its rollouts' scores and its oracle's, which is None if that row never came back."""
    ranges = ranges or [(0, 1)] * len(groups)
    prompts = [Prompt(Oracle(f"sample {n}", OracleText("a", "a test"), [5]), r) for n, r in enumerate(ranges)]
    rows = [(group, RowKind.SAMPLED, score) for group, (scores, _) in enumerate(groups) for score in scores]
    rows += [(group, RowKind.ORACLE, score) for group, (_, score) in enumerate(groups) if score is not None]
    prompt_of_row, kinds, scores = zip(*rows, strict=True)
    settings = read_settings(section)
    stream = DemonstrationStream(settings.objective.offline, make_encoder(), len(groups), None)
    run = TrainingRun(settings=settings, demonstrations=stream, nonfinite_folder="", **{"prompts_per_update": 99} | run)
    scored = ScoredRows(prompts, np.array(prompt_of_row), kinds, np.array(scores, float), np.ones(len(rows), int))
    return Step(run, number, scored, {})
