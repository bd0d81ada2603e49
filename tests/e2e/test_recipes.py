"""The recipe that runs without a GPU, through the launch line in its header."""

import json

import pandas
import pytest

from tests.e2e.launching import run_verl
from tests.verl_config import launch_arguments
from tests.verl_data import gsm8k_row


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
