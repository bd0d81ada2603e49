"""GPU commands under `+orarl=rehearsal`, on two ranks and in bfloat16, against gradients in float64."""

import re
import shutil

import peft
import pytest
import torch

from tests.architectures import flat_gradient, make_architecture
from tests.distributed.cell_reference import widened
from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, RATE, TINY_RUN, run_verl, write_inputs
from tests.e2e.reference import assert_scored_by, log_probs, real
from tests.tiny_model import make_model
from tests.verl_data import row

ACTOR, MODEL, N, KL = "actor_rollout_ref.actor", "actor_rollout_ref.model", 4, 0.5
ALL_ON = "Fast paths: skip_old_pass is on; response_logits is on; shared_prompt is on."
PASSED = "the self-check passed for the actor: with skip_old_pass, response_logits, shared_prompt"
SWITCHES = "algorithm.adv_estimator=orarl", "+orarl=rehearsal"
GPU_COMMAND = (
    *TINY_RUN,
    CUSTOM_REWARD,
    KEEP_BARE,
    "data.train_batch_size=4",
    f"actor_rollout_ref.rollout.n={N}",
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2",
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=2",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu=2",
    "trainer.n_gpus_per_node=2",
)
SAVING = "trainer.save_freq=1", "trainer.default_local_dir=checkpoints"
WITH_KL = f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_type=mse", f"{ACTOR}.kl_loss_coef={KL}"


def rehearse(folder, *overrides, model=None):
    rows = [row("mine", f"Say {t}.", t, index=0, split="train", oracle=f"={t}") for t in ("a", "bb", "ccc", "dddd")]
    write_inputs(folder, rows)
    if model is not None:
        model.save_pretrained(folder / "model")
    run = run_verl(folder, *SWITCHES, *GPU_COMMAND, *overrides)
    assert run.status == 0, run.log[-8000:]
    return run


def expected_gradient(model, rows, reference=None):
    model.zero_grad()
    terms = [-log_probs(model, row) * torch.tensor(row["advantages"]) for row in rows]
    if reference is not None:
        terms = [
            term + KL / 2 * (log_probs(model, row) - log_probs(reference, row).detach()) ** 2
            for term, row in zip(terms, rows, strict=True)
        ]
    torch.cat(terms).mean().backward()
    return flat_gradient(model)


def assert_both_steps(run, model, reference=None, most=0.04):
    """The sampler has each step's weights, and the gradient is theirs but for the rounding of bfloat16."""
    model, reference = widened(model), reference and widened(reference)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for step in (1, 2):
        [rows], [found] = map(real, run.calls("train", step)), run.gradients(step)
        assert_scored_by(model, [row for row in rows if row["session"] != N], "rollout_log_probs", 0.1)
        expected = expected_gradient(model, rows, reference)
        assert 1e-4 < (found - expected).norm() / expected.norm() < most
        torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(weights) - RATE * found, weights)


@pytest.fixture(scope="module")
def defaults(tmp_path_factory):
    return rehearse(tmp_path_factory.mktemp("defaults"), *SAVING)


def test_verl_s_defaults_stay_and_the_log_lists_what_did_not(defaults):
    [replaced] = re.findall(r"running 2 rank\(s\) on the CPU, with (.*)\.", defaults.log)
    assert replaced.split() == [
        "rollout.name=transformers",
        "rollout.dtype=float32",
        "rollout.tensor_model_parallel_size=1",
        "actor.fsdp_config.use_torch_compile=False",
    ]
    assert "this rehearsal keeps fsdp in bf16, with packed rows" in defaults.log
    assert "the same command on GPUs would resume from them" in defaults.log
    assert {line["module"] for line in defaults.read("gradients.jsonl")} == {"FullyShardedDataParallel"}
    assert len(list(defaults.folder.glob("train-*.jsonl"))) == 2


def test_the_defaults_train_on_the_right_gradient(defaults):
    assert_both_steps(defaults, make_model())


def test_the_fast_paths_are_checked_once(defaults):
    assert (defaults.log.count(ALL_ON), defaults.log.count(PASSED)) == (1, 1)
    assert 0 < defaults.metrics(1)["speed/self_check_error"] < 0.05
    assert "speed/self_check_error" not in defaults.metrics(2)
    assert "speed/computed_tokens" in defaults.metrics(2)


def test_a_run_resumes_and_its_check_turns_off_a_path_that_has_broken_since(defaults, tmp_path):
    shutil.copytree(defaults.folder / "checkpoints/global_step_1", tmp_path / "checkpoints/global_step_1")
    (tmp_path / "checkpoints/latest_checkpointed_iteration.txt").write_text("1")
    run = rehearse(tmp_path, *SAVING, f"{MODEL}.external_lib=breaking")
    assert [line["step"] for line in run.read("metrics.jsonl")] == [2]
    assert re.findall(r"WARNING.*the self-check turned (\w+) off for the actor on all ranks", run.log) == [
        "shared_prompt"
    ]
    assert run.metrics(2)["speed/self_check_error"] > 0.15
    assert "speed/computed_tokens" not in run.metrics(2)
    outputs = [{key: row["output"] for key, row in each.rollouts(2).items()} for each in (run, defaults)]
    assert outputs[0] == outputs[1]
    [resumed], [unbroken] = run.gradients(2), defaults.gradients(2)
    assert (resumed - unbroken).norm() < 0.04 * unbroken.norm()


def adapt(folder, model):
    """With both factors random, so that the KL term has a gradient from the first step."""
    torch.manual_seed(0)
    layers = ["q_proj", "v_proj"]
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=1, target_modules=layers, init_lora_weights=False)
    (model := peft.get_peft_model(model, settings)).save_pretrained(folder / "adapter")
    return model, (f"{MODEL}.lora_rank=2", f"{MODEL}.lora_adapter_path='{folder / 'adapter'}'")


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param([f"{ACTOR}.strategy=fsdp2"], id="fsdp2"),
        pytest.param([LEGACY, f"{ACTOR}.fsdp_config.param_offload=true"], id="fsdp-legacy", marks=pytest.mark.slow),
    ],
)
def test_lora_with_a_kl_loss(tmp_path, setup):
    model, lora = adapt(tmp_path, make_model())
    run = rehearse(tmp_path, *lora, *WITH_KL, *setup)
    assert (ALL_ON in run.log, PASSED in run.log) == (True, True)
    assert_both_steps(run, model, make_model())


@pytest.mark.slow
def test_experts_with_sequence_parallelism_fused_kernels_and_a_reference(tmp_path):
    model = make_architecture("qwen3_moe", num_experts_per_tok=4)  # all four, so rounding cannot change the choice
    options = f"{ACTOR}.ulysses_sequence_parallel_size=2", f"{MODEL}.use_fused_kernels=true"
    run = rehearse(tmp_path, *options, *WITH_KL, model=model)
    assert_both_steps(run, model, model)


@pytest.mark.slow
def test_verl_s_own_ppo_with_its_critic(tmp_path):
    run = rehearse(tmp_path, "algorithm.adv_estimator=gae", "critic.model.path=model")
    assert "Fast paths" not in run.log
    for name in ("actor/grad_norm", "critic/grad_norm"):
        assert 0 < run.metrics(2)[name] < 1e4


@pytest.mark.slow
def test_a_real_model_trains_on_gsm8k_with_every_fast_path_proved(gsm8k):
    data = "train_files=train.parquet", "val_files=val.parquet", "train_batch_size=4", "max_response_length=256"
    trainer = "total_training_steps=2", "val_before_train=false", "logger=[file]", "n_gpus_per_node=2"
    run = run_verl(
        gsm8k,
        *SWITCHES,
        *(f"data.{setting}" for setting in data),
        *(f"trainer.{setting}" for setting in trainer),
        f"{MODEL}.path=HuggingFaceTB/SmolLM2-135M-Instruct",
        f"{ACTOR}.ppo_mini_batch_size=4",
        "actor_rollout_ref.rollout.n=8",
    )
    assert run.status == 0, run.log[-8000:]
    assert [text for text in ("keeps fsdp in bf16, with packed rows", ALL_ON, PASSED) if text not in run.log] == []
    for metrics in map(run.metrics, (1, 2)):
        assert (metrics["orarl/oracle_score_min"], metrics["orarl/kept_rows"]) == (1, 16)
        assert metrics["actor/grad_norm"] > 0
