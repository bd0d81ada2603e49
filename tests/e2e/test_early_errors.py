"""A wrong setup stops the real command, and says what to do."""

import pytest

from tests.e2e.launching import CUSTOM_REWARD, TINY_RUN, run_verl, write_inputs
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


@pytest.mark.slow
def test_oracles_in_the_wrong_format_stop_the_run_before_a_model_loads(tmp_path):
    write_inputs(tmp_path, [row("mine", "?", f"wrong {index}", index=index, split="train") for index in range(2)])
    (tmp_path / "model/model.safetensors").unlink()
    sizes = "data.train_batch_size=2", "actor_rollout_ref.rollout.n=3"
    run = run_verl(tmp_path, "+orarl=cpu", *TINY_RUN, SWITCH, CUSTOM_REWARD, *sizes)
    assert run.status != 0
    assert "2 of the first step's 2 oracles are unusable" in run.log
    assert "the oracle 'wrong 0', from the ground truth, scored 0" in run.log
