"""`+orarl=auto` on prompts with images and videos, over several agent loop workers and ranks."""

import pandas
import pytest

from orarl.cli.main import main
from tests.annotated import RECORDS, write_media, write_records
from tests.e2e.launching import LEGACY, TINY_RUN, V1, run_verl
from tests.e2e.reference import real
from tests.tiny_vision import save_model


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [V1, LEGACY])
def test_the_first_stage_and_groups_of_unlike_sizes_train_with_their_media(tmp_path, trainer):
    save_model(tmp_path / "model")
    write_media(tmp_path)
    records = write_records(tmp_path / "all.jsonl", RECORDS)
    assert main(["data", "prepare", str(records), "--out", f"{tmp_path}/train.parquet"]) == 0
    table = pandas.read_parquet(tmp_path / "train.parquet")
    pandas.concat([table] * 32).to_parquet(tmp_path / "train.parquet")  # Each task then has enough to hold some back.
    overrides = (
        "++algorithm.orarl.imitation.lr=0.01",
        "actor_rollout_ref.model.external_lib=[media_spy,imitated]",
        "actor_rollout_ref.rollout.n=6",
        "actor_rollout_ref.rollout.agent.num_workers=2",
        "trainer.n_gpus_per_node=2",
        "trainer.total_training_steps=1",
        f"data.train_batch_size={len(RECORDS)}",
        "data.val_files=train.parquet",
        "data.max_prompt_length=512",
        "data.max_response_length=100",
    )
    run = run_verl(tmp_path, "+orarl=[cpu,tasks,auto]", *TINY_RUN, *overrides, trainer)
    assert run.status == 0, run.log[-8000:]

    [rows], metrics = run.calls("train", 1), run.metrics(1)
    assert metrics["imitation/rows"] == 6 * len(RECORDS)
    assert metrics["imitation/kept"] == 0  # The random model earns nothing either way.
    without = metrics["orarl/oracles_too_long"]
    assert 0 < without < len(RECORDS)
    assert metrics["orarl/rollouts_per_prompt"] == (2 * (len(RECORDS) - without) + 6 * without) / len(RECORDS)
    assert len(real(rows)) == len(RECORDS) - without + 1  # the oracles, and the one rollout that always stays
    assert metrics["training/rollout_probs_diff_max"] < 0.1  # The sampler and the actor saw the same media.
