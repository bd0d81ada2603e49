"""The first stage under EasyR1. A response's score is its first digit, out of 9."""

import shutil

import pytest
import torch

from tests.easyr1.launching import ACTOR, SPIED, TEMPERATURE, train
from tests.easyr1.test_scripted import OURS, REWARD, SELECTED, assert_gradient, log_probs, texts, tokenizer
from tests.other_tokens import plain_opd_loss, save_foreign_teacher
from tests.tiny_model import make_model, response_log_probs

ORACLE = "9, as 3 * 3 = 9"
RECORDS = [{"prompt": f"Question {number}?", "answer": "9", "solution": ORACLE} for number in range(36)]
TRIES = SELECTED, f"{OURS}.imitation.enable=true", f"{OURS}.imitation.lr=0.01", f"{OURS}.imitation.batch_size=4"


def launch(folder, *arguments):
    (folder / "reward.py").write_text(REWARD)
    sizes = (
        "data.rollout_batch_size=2",
        f"{ACTOR}.global_batch_size=2",
        "worker.rollout.n=4",
        "data.max_prompt_length=40",
    )
    sizes += tuple(f"{ACTOR}.micro_batch_size_per_device_for_{use}=2" for use in ("update", "experience"))
    others = "worker.reward.reward_function=reward.py", "algorithm.use_kl_loss=true", "trainer.max_steps=2"
    script = {"": ["1 a", "0 b", "4 c", "2 d"]}
    return train(folder, RECORDS, *SPIED, *sizes, *others, f"{OURS}.oracle.key=solution", *arguments, script=script)


@pytest.mark.parametrize(
    "setting", ["trainer.n_gpus_per_node=2", pytest.param(f"{ACTOR}.model.lora.rank=4", marks=pytest.mark.slow)]
)
def test_the_imitated_model_is_the_reference_also_after_a_resume(tmp_path, setting):
    arguments = *TRIES, setting, "trainer.save_freq=1", "trainer.val_before_train=true"
    run = launch(tmp_path, *arguments)
    assert (run.steps[1]["imitation/kept"], run.steps[1]["imitation/rows"]) == (1, 16)
    assert "val/overall_reward" in run.steps[0]
    assert abs(run.steps[1]["actor/kl_loss"]) < 1e-5 < 1e-3 < abs(run.steps[2]["actor/kl_loss"])

    shutil.copytree(tmp_path / "run", (again := tmp_path / "again") / "run")
    (again / "run/checkpoint_tracker.json").write_text('{"last_global_step": 1}')
    resumed = launch(again, *arguments)
    assert resumed.steps[2]["actor/kl_loss"] == pytest.approx(run.steps[2]["actor/kl_loss"], rel=1e-3)
    assert len(resumed.gradients()) == 1


def test_bare_answers_that_do_not_raise_the_reward_leave_the_starting_weights(tmp_path):
    run = launch(
        tmp_path, *TRIES, f"{OURS}.oracle.key=null", f"{OURS}.oracle.template='9 {{answer}}'", "algorithm.kl_coef=0"
    )
    assert "The starting weights are restored, because the bare answers of" in run.log
    rows, model = run.updates()[0], make_model()
    loss = torch.cat([-row["advantage"] * log_probs(model, row) for row in rows]).mean()
    assert_gradient(model, loss, run.gradients()[4])


def test_a_teacher_with_another_tokenizer_is_distilled_from_single_rollouts_before_rl(tmp_path):
    save_foreign_teacher(tmp_path / "teacher")
    distilling = f"{OURS}.teacher.path=teacher", f"{OURS}.opd.first=true", f"{OURS}.console.brief=true"
    distilling += ("trainer.logger=[console]",)
    run = launch(tmp_path, SELECTED, *distilling, "trainer.max_steps=4", "algorithm.kl_coef=0", "trainer.save_freq=4")
    model, updates = make_model().double(), run.updates()
    rows = [row | {"prompts": row["prompt"], "responses": row["response"]} for row in updates[0]]
    assert_gradient(model, plain_opd_loss(rows, lambda row: log_probs(model, row), TEMPERATURE)[0], run.gradients()[0])
    assert list(map(len, updates)) == [2, 2, 2, 8]
    assert ("step 3/4 | distillation" in run.log, "step 4/4 | RL" in run.log) == (True, True)


def test_sft_then_grpo_is_one_launch(tmp_path):
    run, model = launch(tmp_path, f"{OURS}.imitation.share=0.5"), make_model()
    rows = [(tokenizer.encode(f"<turn>Question {n}?<end><turn>"), tokenizer.encode(f"{ORACLE}<end>")) for n in range(2)]
    assert_gradient(model, -torch.cat([response_log_probs(model, *row) for row in rows]).mean(), run.gradients()[0])
    [update] = run.updates()
    assert sorted(texts(row)[0] for row in update) == ["Question 2?"] * 4 + ["Question 3?"] * 4
    assert abs(run.steps[2]["actor/kl_loss"]) < 1e-5
