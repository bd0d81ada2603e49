"""Every preset and recipe, composed by Hydra and checked by verl and by us."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass

from orarl import OraRLConfig
from orarl.cli.main import main
from orarl.cli.mixture_file import read_mixture
from orarl.integrations.verl_plugin.startup.doctor import compose_config
from orarl.integrations.verl_plugin.startup.preflight import check_config
from orarl.tasks.registry import BUILT_IN
from orarl.toolkit.prepare.layouts import LAYOUTS
from tests.annotated import TEXT_TASKS
from tests.conftest import ROOT
from tests.tiny_model import save_tiny_model
from tests.verl_config import PRESETS, launch_arguments, verl_config

OPD_ALONE = ["opd", "opd_cpu", "self_teaching"]
WITH_AUTO = ["calculator", "distil_cpu", "text", "text_7b", "text_7b_lora"]
RECIPES = sorted(path.stem for path in ROOT.glob("recipes/*.yaml") if path.stem not in OPD_ALONE + WITH_AUTO)
NEEDS = {
    "fast": ["algorithm.adv_estimator=orarl"],
    "tasks": ["algorithm.adv_estimator=orarl"],
    "opd": ["algorithm.adv_estimator=orarl", "algorithm.orarl.teacher.path=big"],
    "anchored": ["algorithm.adv_estimator=orarl", "algorithm.orarl.teacher.path=big", "algorithm.orarl.offline.path=a"],
}
GRPO_COMMAND = (
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.n=8",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4",
)


def validate(config, estimator="orarl"):
    """Returns the method's settings. This skips our hook, which would turn this process into a CPU launcher."""
    from verl.utils.config import validate_config

    validate_config.__wrapped__(config, need_reference_policy(config), need_critic(config))
    omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    assert config.algorithm.adv_estimator == estimator
    return check_config(config).method


def test_the_list_of_presets_is_complete():
    assert sorted(path.stem for path in ROOT.glob("configs/orarl/*.yaml")) == PRESETS


@pytest.mark.parametrize(
    ("presets", "changes"),
    [
        ("auto", {"oracle_boost": 4, "boost_weight": "shortfall", "drop_weightless": True}),
        ("paper", {}),
        ("no_pruning", {"prune": False}),
        ("no_correction", {"correct": False}),
        ("naive", {"advantages": "grpo", "prune": False, "correct": False}),
        ("sft", {"advantages": "sft"}),
        ("[paper,no_pruning,no_correction]", {"prune": False, "correct": False}),
    ],
)
def test_a_preset_selects_the_method_and_changes_only_its_own_settings(presets, changes):
    assert validate(verl_config(f"+orarl={presets}", *GRPO_COMMAND)) == replace(OraRLConfig(), **changes)


@pytest.mark.parametrize("preset", [name for name in PRESETS if name not in ("cpu", "rehearsal")])
def test_every_preset_composes_with_the_cpu_and_yields_to_the_command_line(preset):
    tensor_parallel = "actor_rollout_ref.rollout.tensor_model_parallel_size=1"  # the launch sets it
    overrides = *GRPO_COMMAND, *NEEDS.get(preset, []), tensor_parallel, "++algorithm.orarl.prune=true"
    config = verl_config(f"+orarl=[{preset},cpu]", *overrides)
    assert validate(config).prune
    assert (config.trainer.device, config.actor_rollout_ref.rollout.n) == ("cpu", 8)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("use_v1", [True, False])
def test_a_recipe_s_launch_line_passes_overrides_through_and_has_the_paper_s_settings(recipe, use_v1):
    _, name, *overrides = launch_arguments(recipe)
    config = compose_config(None, name, [*overrides, f"trainer.use_v1={use_v1}"])
    assert (name, config.trainer.use_v1, validate(config)) == (recipe, use_v1, OraRLConfig())
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    assert (rollout.n, rollout.top_p, actor.optim.weight_decay) == (8, 0.85, 0)
    assert actor.ppo_mini_batch_size == config.data.train_batch_size
    assert actor.freeze_vision_tower == recipe.startswith(("paper", "temporal", "seven"))
    assert actor.optim.lr == (1e-6 if config.trainer.nnodes > 1 else 2e-6)


@pytest.mark.parametrize("use_v1", [True, False])
@pytest.mark.parametrize("recipe", ["text", "text_7b", "text_7b_lora"])
def test_the_recipes_for_text_are_valid_for_gpus(recipe, use_v1):
    overrides = [f"trainer.use_v1={use_v1}", "actor_rollout_ref.model.lora.merge=true"]  # or verl would import vLLM
    assert validate(compose_config(None, recipe, overrides)).drop_weightless


@pytest.mark.parametrize("recipe", OPD_ALONE)
@pytest.mark.parametrize("use_v1", [True, False])
def test_a_recipe_of_opd_alone_samples_from_the_whole_distribution_in_one_update(recipe, use_v1):
    _, name, *overrides = launch_arguments(recipe)
    config = compose_config(None, name, [*overrides, f"trainer.use_v1={use_v1}"])
    validate(config, "grpo")
    objective, roles = check_config(config).objective, config.actor_rollout_ref
    assert (objective.opd.weight, objective.opd.task_weight, roles.rollout.top_p) == (1, 0, 1)
    assert roles.actor.ppo_mini_batch_size == config.data.train_batch_size
    assert (objective.teacher.path == roles.model.path) == bool(objective.teacher.template) == (name == "self_teaching")


def test_the_calculator_recipe_brings_its_tool_and_its_oracles_pass_the_doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["recipes", "calculator", "--out", "."]) == 0
    subprocess.run([sys.executable, "calculator.py"], check=True)
    model = f"actor_rollout_ref.model.path={save_tiny_model(tmp_path / 'model')}"
    sizes = "data.max_response_length=200", "actor_rollout_ref.model.use_remove_padding=false"
    assert main(["doctor", "--config-name", "calculator", model, *sizes]) == 0
    assert "of them need the run's tools or reward model" in capsys.readouterr().out


def test_the_seven_task_mixture_is_valid_once_its_files_exist(tmp_path):
    text = (ROOT / "recipes/mixtures/seven_tasks.yaml").read_text()
    (tmp_path / "mixture.yaml").write_text(text)
    for name in re.findall(r"(?:input|media_root): ([^\s,}]+(?:\(unc\)\.p)?)", text):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
    mixture = read_mixture([tmp_path / "mixture.yaml"], {})
    tasks = {source.task or LAYOUTS[source.layout].task for source in mixture.sources}
    assert tasks == BUILT_IN.keys() - {"math", *TEXT_TASKS}
    assert (sum(source.quota for source in mixture.sources), mixture.held_out) == (100_032, 512)


def test_the_trainer_composes_what_the_doctor_does_from_a_user_s_copy_and_with_several_presets(tmp_path, monkeypatch):
    (tmp_path / "orarl").mkdir()  # A folder of that name must not hide the package.
    assert main(["recipes", "paper", "--out", str(tmp_path / "mine")]) == 0
    copy = tmp_path / "mine/paper.yaml"
    copy.write_text(copy.read_text().replace("test_freq: 50", "test_freq: 7"))
    overrides = ["+orarl=no_correction", "trainer.nnodes=2", "+orarl=no_pruning"]
    arguments = "--config-dir", "mine", "--config-name", "paper_multinode", *overrides  # ours, on the user's `paper`
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *arguments, "--cfg", "job"]
    printed = OmegaConf.create(subprocess.check_output(command, cwd=tmp_path, text=True))
    monkeypatch.setattr("sys.argv", ["orarl", "doctor", *arguments])
    assert (printed.trainer.test_freq, printed.algorithm.orarl.correct, printed.algorithm.orarl.prune) == (
        7,
        False,
        False,
    )
    assert OmegaConf.to_container(printed) == OmegaConf.to_container(
        compose_config(str(copy.parent), "paper_multinode", overrides)
    )


@pytest.mark.parametrize("recipe", ["paper", "paper_multinode", "temporal_grounding", "seven_tasks"])
def test_the_paper_s_recipes_have_its_model_with_thinking_off(recipe):
    config = compose_config(None, recipe, [])
    assert config.actor_rollout_ref.model.path.startswith("Qwen/Qwen3.5-")
    assert config.data.apply_chat_template_kwargs == {"enable_thinking": False}


def test_a_config_s_name_may_have_a_dot(tmp_path):
    text = "hydra: {searchpath: [pkg://verl.trainer.config]}\ndefaults: [ppo_trainer, _self_]\ntrainer: {nnodes: 3}"
    (tmp_path / "qwen3.5_grpo.yaml").write_text(text)
    assert compose_config(str(tmp_path), "qwen3.5_grpo", []).trainer.nnodes == 3


def test_the_kuberay_example_fits_its_recipe():
    path = ROOT / "recipes/kuberay/rayjob.yaml"
    job = OmegaConf.load(path).spec
    trainer = compose_config(ROOT / "recipes", job.entrypoint.split()[-1], []).trainer
    [workers] = job.rayClusterSpec.workerGroupSpecs
    gpus = workers.template.spec.containers[0].resources.limits["nvidia.com/gpu"]
    assert (workers.replicas, gpus) == (trainer.nnodes, trainer.n_gpus_per_node)
