"""Further rounds on prompts with images and videos, over several agent loop workers and ranks."""

from collections import Counter

import pytest

from orarl.cli.main import main
from tests.annotated import RECORDS, write_media, write_records
from tests.e2e.launching import LEGACY, TINY_RUN, V1, run_verl
from tests.e2e.reference import real
from tests.tiny_vision import save_model


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [V1, LEGACY])
def test_groups_that_keep_failing_use_the_whole_budget_and_every_round_trains_with_its_media(tmp_path, trainer):
    save_model(tmp_path / "model")
    write_media(tmp_path)
    records = write_records(tmp_path / "all.jsonl", RECORDS)
    assert main(["data", "prepare", str(records), "--out", f"{tmp_path}/train.parquet"]) == 0
    overrides = (
        "++algorithm.orarl.oracle.bare=never",
        "actor_rollout_ref.model.external_lib=media_spy",
        "actor_rollout_ref.rollout.n=6",
        "actor_rollout_ref.rollout.agent.num_workers=2",
        "trainer.n_gpus_per_node=2",
        "trainer.total_training_steps=1",
        f"data.train_batch_size={len(RECORDS)}",
        "data.val_files=train.parquet",
        "data.max_prompt_length=512",
        "data.max_response_length=8",
    )
    run = run_verl(tmp_path, "+orarl=[cpu,tasks,auto]", *TINY_RUN, *overrides, trainer)
    assert run.status == 0, run.log[-8000:]

    [rows], metrics = run.calls("train", 1), run.metrics(1)
    sizes = Counter(Counter(tuple(row["prompts"]) for row in real(rows)).values())
    assert (sizes[8], sizes[4]) == (len(RECORDS) // 2, len(RECORDS) - len(RECORDS) // 2)
    assert metrics["orarl/rollouts_per_prompt"] == len(real(rows)) / len(RECORDS) <= 6
    assert len({tuple(row["responses"]) for row in real(rows)}) == len(real(rows))  # No round repeats another.
    assert metrics["training/rollout_probs_diff_max"] < 0.1  # The sampler and the actor saw the same media.
