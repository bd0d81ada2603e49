import dataclasses
import math
import re
import subprocess
import sys

import numpy as np
import pytest
from omegaconf import OmegaConf

import orarl
from orarl import CorrectionConfig, OraRLConfig, OraRLError, PostSelectionReference
from orarl.config import read_settings


def test_settings_are_read_from_a_hydra_section():
    section = OmegaConf.create({"reward_range": [-1, 1], "oracle_cap_ratio": None, "oracle": {"key": "solution"}})
    settings = read_settings(section)
    assert settings.method == OraRLConfig(reward_range=(-1, 1), oracle_cap_ratio=None)
    assert (settings.oracle.key, settings.has_reward_range) == ("solution", True)
    assert read_settings(None).method == OraRLConfig()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"keep_postive": 1}, "keep_postive is not a setting. Did you mean keep_positive?"),
        ({"oracle": {"templat": "x"}}, "oracle.templat is not a setting. Did you mean oracle.template?"),
        ({"template": "x"}, "template is not a setting. Did you mean oracle.template?"),
        ({"oracle": "solution"}, "oracle must be a section, not 'solution'"),
        ({"oracle": {"template": "#### answer"}}, "oracle.template must be text that contains {answer}"),
        ({"oracle": {"key": 3}}, "oracle.key must name a column"),
        ({"prune": "no"}, "prune must be true or false"),
        ({"keep_positive": 1.5}, "keep_positive must be a whole number"),
        ({"keep_positive": 0, "keep_negative": 0}, "keep_positive and keep_negative are both 0"),
        ({"gain_gamma": math.nan}, "gain_gamma must be a finite number"),
        ({"oracle_boost": -1}, "oracle_boost must be a finite number of at least 0"),
        ({"rms_min_scale": 2}, "rms_min_scale must be a finite number of at least 0 and at most 1"),
        ({"oracle_cap_min": 2}, "oracle_cap_min (2) exceeds oracle_cap_max"),
        ({"reward_range": [1, 1]}, "reward_range must be [lowest, highest]"),
        ({"gain_gamma": "0.5"}, "gain_gamma must be a finite number of at least 0, not '0.5'."),
        ({"gain_gamma": True}, "gain_gamma must be a finite number of at least 0, not True."),
        ({"advantages": "gpro"}, "advantages cannot be 'gpro'. Did you mean grpo?"),
        ({3: 1}, "3 is not a setting."),
        ({"gaurds": {"kl_rows": 1}}, "gaurds is not a setting. Did you mean guards.kl_rows?"),
        ({"guards": {"kl_limit": 1}}, "guards.kl_limit needs a measurement"),
        ({"speed": {"self_check": 0}}, "speed.self_check must be true or false, not 0."),
        ({"teacher": {"template": "{prompt}"}}, "teacher.template must be text that contains {prompt} and {annot"),
        ({"offline": {"origin_weights": {"web": -1}}}, "offline.origin_weights must map origins to weights of at"),
        ({"anchor": {"weight": 0.5}}, "anchor.weight=0.5 needs a teacher"),
        ({"reward_range": 1}, "reward_range must be [lowest, highest]"),
    ],
)
def test_a_wrong_setting_is_named_in_full(section, message):
    with pytest.raises(OraRLError, match=re.escape(f"algorithm.orarl.{message}")):
        read_settings(OmegaConf.create(section))


def test_numpy_s_numbers_a_numbered_origin_and_a_template_of_several_lines_are_accepted():
    config = OraRLConfig(gain_gamma=np.float32(0.5), keep_positive=np.int64(2))
    assert config == OraRLConfig(gain_gamma=0.5, keep_positive=2)
    section = {"offline": {"origin_weights": {2024: 0}}, "teacher": {"template": "Hint:\n{annotation}\n{prompt}"}}
    objective = read_settings(OmegaConf.create(section)).objective
    assert objective.offline.origin_weights == {"2024": 0}
    assert objective.teacher.template == section["teacher"]["template"]


def test_the_correction_classes_validate_themselves_and_are_frozen():
    with pytest.raises(ValueError, match="eps"):
        CorrectionConfig(eps=0)
    with pytest.raises(ValueError, match="policy_rms"):
        PostSelectionReference(-1, 0, 1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        CorrectionConfig().eps = 1


def test_public_names_load_on_first_use():
    assert all(callable(getattr(orarl, name)) for name in orarl.__all__)
    code = "import orarl, sys; print({'numpy', 'torch', 'verl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_public_losses_load_without_pydantic():
    names = "response_token_logps, sampled_token_opd_loss, distributed_masked_mean"
    code = f"import sys; sys.modules['pydantic'] = None; from orarl import {names}"
    subprocess.run([sys.executable, "-c", code], check=True)
