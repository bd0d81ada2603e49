"""Each recipe, through the launch line in its header."""

import json
import re
import shlex
import subprocess
import sys

import pandas
import pytest
from omegaconf import OmegaConf
from verl.utils.config import validate_config

from tests.conftest import ROOT
from tests.e2e.launching import run_verl
from tests.verl_data import gsm8k_row


def launch_arguments(name):
    header = (ROOT / f"recipes/{name}.yaml").read_text()
    [line] = re.findall(r"python -m verl\.trainer\.main_ppo (.*)", header)
    return [str(ROOT / word) if word == "recipes" else word for word in shlex.split(line)]


def test_the_gpu_recipe_passes_the_checks_of_verl_and_ours():
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *launch_arguments("gsm8k"), "--cfg", "job"]
    config = OmegaConf.create(subprocess.check_output(command, text=True))
    assert config.algorithm.adv_estimator == "orarl"
    validate_config(config, use_reference_policy=False, use_critic=False)


@pytest.mark.slow
def test_a_real_model_trains_on_the_worked_solutions_of_gsm8k(tmp_path, shared_file):
    for split in ("train", "val"):
        records = map(json.loads, shared_file(f"data/gsm8k-{split}.jsonl").read_text().splitlines())
        rows = [gsm8k_row(record["question"], record["answer"], index) for index, record in enumerate(records)]
        pandas.DataFrame(rows).to_parquet(tmp_path / f"{split}.parquet")
    files = "data.train_files=train.parquet", "data.val_files=val.parquet"
    run = run_verl(tmp_path, *launch_arguments("gsm8k_cpu"), *files, "trainer.logger=[file]")
    assert run.status == 0, run.log[-8000:]
    for metrics in map(run.metrics, (1, 2, 3)):
        assert (metrics["orarl/oracle_score_min"], metrics["orarl/kept_rows"]) == (1, 16)
        assert metrics["actor/grad_norm"] > 0
