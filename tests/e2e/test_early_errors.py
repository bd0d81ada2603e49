"""A wrong setup stops the real command, and says what to do."""

import pandas

from tests.e2e.launching import CUSTOM_REWARD, TINY_RUN, run_verl
from tests.tiny_model import save_tiny_model
from tests.verl_data import row

SWITCH = "algorithm.adv_estimator=orarl"


def test_a_wrong_setting_stops_the_run_before_ray_starts(tmp_path):
    run = run_verl(tmp_path, SWITCH, "++algorithm.orarl.keep_negativ=3")
    assert run.status != 0
    assert "algorithm.orarl.keep_negativ is not a setting. Did you mean keep_negative?" in run.log
    assert "ray init kwargs" not in run.log


def test_a_plugin_that_verl_did_not_load_is_reported_at_once(tmp_path):
    run = run_verl(tmp_path, SWITCH, VERL_USE_EXTERNAL_PLUGINS="none")
    assert run.status != 0
    assert "verl did not load the orarl plugin. If VERL_USE_EXTERNAL_PLUGINS is set" in run.log
    assert "ray init kwargs" not in run.log


def test_oracles_in_the_wrong_format_stop_the_first_step_before_any_update(tmp_path):
    save_tiny_model(tmp_path / "model")
    rows = pandas.DataFrame([row("mine", "?", f"wrong {index}", index=index, split="train") for index in range(2)])
    for name in ("train", "val"):
        rows.to_parquet(tmp_path / f"{name}.parquet")
    run = run_verl(
        tmp_path, *TINY_RUN, SWITCH, CUSTOM_REWARD, "data.train_batch_size=2", "actor_rollout_ref.rollout.n=3"
    )
    assert run.status != 0
    assert "2 of the first step's 2 oracles are unusable" in run.log
    assert "the oracle 'wrong 0', from the ground truth, scored 0" in run.log
    assert run.calls("infer", 1) == run.calls("train", 1) == []
