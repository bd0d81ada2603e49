"""OPD through the real command: alone, on data that is only prompts, and beside GRPO until a guard stops it."""

import math

import pytest
import torch
from verl.utils.config import omega_conf_to_dataclass

from tests.e2e.launching import (
    CUSTOM_REWARD,
    LEGACY,
    RATE,
    TEMPERATURE,
    TINY_RUN,
    V1,
    run_verl,
    train_tiny_model,
    write_inputs,
)
from tests.e2e.reference import log_probs, real
from tests.plain_objective import gradient_of
from tests.tiny_model import make_model, make_teacher, make_tokenizer, save_tiny_model
from tests.verl_config import verl_config
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient, whole_batch_gradient

PROMPTS = [{"prompt": [{"role": "user", "content": text}]} for text in ("Say a.", "Count to three.", "Hello?")]
TEACHER, ROLLOUTS = "algorithm.orarl.teacher.path=teacher", "actor_rollout_ref.rollout.n=3"


def opd_loss(model, rows):
    """Return the published loss of these rows, and its statistics."""
    student, teacher = (torch.cat([log_probs(m, row) for row in rows]) for m in (model, make_teacher().double()))
    gap = (teacher - student).detach()
    advantage = gap.clamp(-10, 10)
    stats = {
        "advantage_mean": advantage.mean(),
        "advantage_std": advantage.std(correction=0),
        "advantage_positive_fraction": (advantage > 0).double().mean(),
        "advantage_clip_fraction": (gap.abs() > 10).double().mean(),
        "student_logp_mean": student.mean(),
        "teacher_logp_mean": teacher.mean(),
    }
    return -(advantage * student).mean(), {name: value.item() for name, value in stats.items()}


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param([V1], id="v1"),
        pytest.param([LEGACY, "trainer.n_gpus_per_node=2"], id="legacy", marks=pytest.mark.slow),
    ],
)
def test_alone_it_needs_no_reward_and_takes_the_published_loss_of_the_whole_batch(tmp_path, setup):
    save_tiny_model(tmp_path / "teacher", make_teacher())
    run = train_tiny_model(tmp_path, PROMPTS, TEACHER, ROLLOUTS, "trainer.test_freq=2", *setup, presets=["opd"])
    model = make_model().double()
    for step in (1, 2):
        [rows] = run.calls("train", step)
        assert len(real(rows)) == 9
        loss, stats = opd_loss(model, real(rows))
        expected = {f"opd/{name}": value for name, value in (stats | {"loss": loss.item()}).items()}
        assert {name: run.metrics(step)[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
        model.zero_grad()
        loss.backward()
        assert_same_gradient(*run.gradients(step), torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        torch.optim.SGD(model.parameters(), RATE).step()
    assert "A sample that verl cannot score gets 0" in run.log


@pytest.mark.slow
def test_a_teacher_equal_to_the_student_gives_advantages_of_0_at_temperature_0_7(tmp_path):
    same, lora = "algorithm.orarl.teacher.path=model", "actor_rollout_ref.model.lora_rank=4"
    metrics = train_tiny_model(tmp_path, PROMPTS, same, ROLLOUTS, lora, presets=["opd"]).metrics(1)
    assert TEMPERATURE == 0.7
    assert [metrics[f"opd/advantage_{name}"] for name in ("mean", "std")] == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.slow
def test_beside_grpo_until_the_teacher_gives_nan_and_the_guard_skips_once_and_then_stops(tmp_path):
    teacher = make_teacher()
    teacher.get_input_embeddings().weight.data[make_tokenizer().unk_token_id] = math.nan
    save_tiny_model(tmp_path / "teacher", teacher)
    prompts = ("Say a.", "Say b.", "Say ü.", "Say c.", "Say d.", "Say é.")  # two have the unknown token
    write_inputs(tmp_path, [row("mine", text, "a", index=n, split="train") for n, text in enumerate(prompts)])
    recipe = (
        "+orarl=cpu",
        *TINY_RUN,
        "algorithm.adv_estimator=grpo",
        f"++{TEACHER}",
        "++algorithm.orarl.opd.weight=0.5",
        CUSTOM_REWARD,
        ROLLOUTS,
        "actor_rollout_ref.rollout.top_k=3",  # so that no response has the unknown token
        "data.train_batch_size=2",
        "trainer.n_gpus_per_node=2",
        "++algorithm.orarl.guards={on_nonfinite:skip,max_skips:1}",
        "trainer.total_training_steps=3",
        "trainer.save_freq=1",
        "trainer.default_local_dir=checkpoints",
    )
    run = run_verl(tmp_path, *recipe)

    model, actor = make_model().double(), omega_conf_to_dataclass(verl_config(*recipe).actor_rollout_ref.actor)
    [rows] = run.calls("train", 1)
    rows = [row | {"old_log_probs": log_probs(model, row).tolist()} for row in real(rows)]  # the run skips that pass
    grpo = whole_batch_gradient(model, rows, actor, TEMPERATURE)[0]
    assert grpo.norm() > 0.01
    assert_same_gradient(*run.gradients(1), grpo + gradient_of(0.5 * opd_loss(model, rows)[0], model))

    assert [run.metrics(step)["guards/skipped_updates"] for step in (1, 2)] == [0, 1]
    assert run.status != 0
    sample = "[prompt 2 of the step: mine, index 5, prompt 'Say é.', rollout {}]".format
    assert f"not finite in step 3, update 1: the term `opd` on {sample(1)}, {sample(2)}, {sample(3)}." in run.log
    assert run.gradients(2) == run.gradients(3) == []
    checkpoints = tmp_path / "checkpoints"
    assert sorted(path.name for path in checkpoints.glob("global_step_*")) == ["global_step_1", "global_step_2"]
    assert (checkpoints / "latest_checkpointed_iteration.txt").read_text() == "2"
    saved = [row for path in checkpoints.glob("nonfinite/step_3_update_1/*") for row in torch.load(path)["rows"]]
    assert sorted(row["teacher_log_probs"].isnan().any().item() for row in saved) == [False] * 3 + [True] * 3
