"""The learning benchmarks shorten verl's calls between actors. That must change nothing that a run learns."""

import os

import pytest
import torch

from tests.conftest import ROOT
from tests.e2e.launching import CUSTOM_REWARD, LEGACY, probe_variables, train_tiny_model
from tests.verl_data import row

# The prompts are equally long, so that they are read together. The last has no oracle, and gets further rounds.
ROWS = [
    row("mine", "First?", "1", oracle="=1", split="train"),
    row("mine", "Other?", "2", oracle="=2", split="train"),
    row("math_dapo", "Third?", "3", oracle="", split="train"),
]


@pytest.mark.slow
def test_a_run_has_the_same_rollouts_and_gradients(tmp_path):
    runs = []
    for modules in ("", "fewer_calls"):
        (folder := tmp_path / (modules or "stock")).mkdir()
        paths = os.pathsep.join([probe_variables(folder)["PYTHONPATH"], str(ROOT / "benchmarks/preloading")])
        variables = {"VERL_USE_EXTERNAL_MODULES": modules, "PYTHONPATH": paths}
        overrides = LEGACY, CUSTOM_REWARD, "actor_rollout_ref.rollout.n=8"
        runs.append(train_tiny_model(folder, ROWS, *overrides, presets=["auto"], **variables))
    for step in (1, 2):
        stock, short = ({key: (r["output"], r["score"]) for key, r in run.rollouts(step).items()} for run in runs)
        assert len(set(stock.values())) > len(ROWS)
        assert short == stock
        torch.testing.assert_close(*(run.gradients(step) for run in runs), rtol=1e-4, atol=1e-6)
