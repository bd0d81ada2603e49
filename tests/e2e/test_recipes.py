"""The recipe that runs without a GPU, through the launch line in its header."""

import pytest

from tests.e2e.launching import run_verl
from tests.verl_config import launch_arguments


@pytest.mark.slow
def test_a_real_model_trains_on_the_worked_solutions_of_gsm8k(gsm8k):
    files = "data.train_files=train.parquet", "data.val_files=val.parquet"
    run = run_verl(gsm8k, *launch_arguments("gsm8k_cpu"), *files, "trainer.logger=[file]")
    assert run.status == 0, run.log[-8000:]
    for metrics in map(run.metrics, (1, 2, 3)):
        assert (metrics["orarl/oracle_score_min"], metrics["orarl/kept_rows"]) == (1, 16)
        assert metrics["actor/grad_norm"] > 0
