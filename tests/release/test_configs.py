"""Configs that were written against the release keep their keys, presets, recipes and module paths."""

import base64
import importlib
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

from tests.conftest import ROOT
from tests.release.surface import describe_arguments, describe_yaml_files, flatten, released, settings_by_key
from tests.verl_config import verl_config

DEFAULTS, PRESETS, RECIPES = released("settings"), released("presets"), released("recipes")
CHANGED = {
    "gain_gamma": 0.5,
    "oracle_scale": 3,
    "oracle_gap_beta": 1,
    "oracle_cap_ratio": None,
    "oracle_cap_min": 0.1,
    "oracle_cap_max": 0.9,
    "keep_positive": 2,
    "keep_negative": 3,
    "rms_match": False,
    "rms_min_scale": 0.5,
    "sigma_floor": 0.01,
    "reward_range": [-1, 1],
    "oracle_boost": 1,
    "prune": False,
    "correct": False,
    "advantages": "orarl",  # the only one that takes a boost
    "oracle": {"key": "extra_info.solution", "template": "#### {answer}"},
    "teacher": {"path": "big", "temperature": 0.7, "offload": True, "template": "{prompt} {annotation}"},
    "opd": {"weight": 0.5, "task_weight": 0.25, "advantage_clip": 5},
    "anchor": {"weight": 0.1, "reverse": True},
    "offline": {
        "path": "demonstrations.jsonl",
        "weight": 0.2,
        "origin_weights": {"web": 0.5},
        "preferred_weight": 0.3,
        "batch_size": 4,
        "warmup_steps": 2,
    },
    "scaling": {"per_task": True, "floor": 0.1},
    "guards": {"on_nonfinite": "skip", "max_skips": 1, "kl_every": 2, "kl_rows": 4, "kl_limit": 0.5},
    "speed": {"skip_old_pass": False, "response_logits": False, "shared_prompt": False},
}
SPAN = "<answer>1 to 3</answer>"


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def test_every_key_keeps_its_default():
    assert settings_by_key(None).items() >= DEFAULTS.items()


@pytest.mark.parametrize("container", [dict, OmegaConf.create])
def test_every_key_can_be_set(container):
    assert {key.removesuffix(".web") for key in flatten(CHANGED)} == set(DEFAULTS)
    assert settings_by_key(container(CHANGED)).items() >= flatten(CHANGED).items()


@pytest.mark.parametrize("file", sorted(PRESETS.keys() - {"sparse.yaml"}))  # The changelog has its upgrade step.
def test_a_preset_sets_what_it_set(file):
    config = verl_config(f"+orarl={file.removesuffix('.yaml')}")
    values = flatten(OmegaConf.to_container(config))
    before = {key: value for key, value in PRESETS[file].items() if key != "defaults"}
    if file == "sft.yaml":  # It samples nothing now, so it has no use for the settings of the sampler and the loss.
        before = {key: value for key, value in before.items() if key.startswith("algorithm.")}
    assert {key: values[key] for key in before} == before


def test_every_recipe_sets_what_it_set_except_for_the_paper_s_model():
    now = describe_yaml_files(ROOT / "recipes")
    changed = {(file, key) for file, values in RECIPES.items() for key in values if now[file][key] != values[key]}
    changed.remove(("kuberay/rayjob.yaml", "spec.entrypoint"))  # It finds the same recipe in the package.
    changed = {(file, key) for file, key in changed if key != "trainer.logger"}  # They write the file log too.
    assert changed == {(file, "actor_rollout_ref.model.path") for file in ("paper.yaml", "paper_multinode.yaml")}


@pytest.mark.parametrize("path", ["pkg://orarl", "pkg://orarl.tasks.registry"])
def test_verl_loads_the_reward_function_by_its_path(path):
    from verl.utils.import_utils import load_extern_object

    score = load_extern_object(path, "compute_score")
    result = score(data_source="temporal_grounding", solution_str=SPAN, ground_truth="[1, 5]", extra_info={})
    assert result == {"score": 0.5, "annotation_ok": 1}


def test_verl_loads_the_optional_reward_by_its_path():
    from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase
    from verl.utils.import_utils import load_extern_object

    manager = load_extern_object("pkg://orarl.integrations.verl_plugin.optional_reward", "OptionalReward")
    assert issubclass(manager, RewardManagerBase)


def test_easyr1_s_reward_function_loads_as_a_file_and_as_a_module():
    from verl.utils.import_utils import load_module

    for module in (load_module(str(ROOT / "orarl/easyr1.py")), importlib.import_module("orarl.easyr1")):
        assert (module.REWARD_NAME, module.REWARD_TYPE) == ("orarl", "batch")
        assert list(describe_arguments(module.compute_score))[:2] == ["reward_inputs", "task"]
        scores = module.compute_score([{"response": SPAN, "ground_truth": "[1, 5]"}], task="temporal_grounding")
        assert scores == [{"overall": 0.5, "temporal_grounding": 0.5, "annotation_ok": 1}]


def test_easyr1_s_launcher_runs_as_a_module():
    """This environment has verl, so the launcher gets as far as asking for EasyR1."""
    result = python("-m", "orarl.easyr1")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("orarl: ")
    assert "EasyR1" in result.stderr


def test_a_task_arrives_through_the_entry_point_group(tmp_path):
    (tmp_path / "shouting.py").write_text("import orarl\norarl.register_task('shout', score=max, oracle=str.upper)")
    package = tmp_path / "shouting-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: shouting\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[orarl.tasks]\nshout = shouting\n")
    result = python("-c", "import orarl; print(orarl.oracle_text('shout', 'hi'))", PYTHONPATH=str(tmp_path))
    assert result.stdout == "HI\n", result.stderr


def test_a_task_arrives_through_the_environment():
    task = SimpleNamespace(parse="{}".format, oracle=str.upper, store=None)
    shipped = base64.b64encode(pickle.dumps({"shout": task})).decode()
    result = python("-c", "import orarl; print(orarl.oracle_text('shout', 'hi'))", ORARL_TASKS=shipped)
    assert result.stdout == "HI\n", result.stderr
