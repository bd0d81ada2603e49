"""A teacher with another tokenizer through the real command: alone, at a server beside oracles, and as a stage."""

import json
import re

import pytest

from tests.e2e.launching import CUSTOM_REWARD, KEEP_BARE, LEGACY, TINY_RUN, V1, run_verl, train_tiny_model, write_inputs
from tests.e2e.reference import TEMPERATURE, log_probs, real
from tests.e2e.scripting import FIRST_DIGIT, SWITCH, assert_step, plan_of, train_on_queues
from tests.other_tokens import make_byte_tokenizer, make_foreign_teacher, plain_opd_loss, save_foreign_teacher, spell
from tests.plain_objective import gradient_of
from tests.teacher_server import serving
from tests.tiny_model import make_model, make_teacher, save_tiny_model
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient

OURS, SLOW = "++algorithm.orarl", pytest.mark.slow
TWO_RANKS = "trainer.n_gpus_per_node=2"
ROWS = [row("mine", f"Say {truth}.", truth, index=0, split="train", oracle=f"={truth}") for truth in "abc"]


@pytest.mark.parametrize("setup", [[V1], [LEGACY, TWO_RANKS]], ids=["v1", "legacy"])
@SLOW
def test_the_preset_opd_takes_it_with_no_further_setting(tmp_path, setup):
    save_foreign_teacher(tmp_path / "teacher")
    overrides = "algorithm.orarl.teacher.path=teacher", "actor_rollout_ref.rollout.n=3", CUSTOM_REWARD, *setup
    run = train_tiny_model(tmp_path, ROWS, *overrides, "trainer.total_training_steps=1", presets=["opd"])
    model, rows = make_model().double(), real(run.calls("train", 1)[0])
    loss, tokens = plain_opd_loss(rows, lambda each: log_probs(model, each), TEMPERATURE)
    assert_same_gradient(*run.gradients(1), gradient_of(loss, model))
    assert run.metrics(1)["opd/judged_fraction"] == pytest.approx(tokens / sum(len(r["responses"]) for r in rows))


@pytest.mark.parametrize("trainer", [V1, pytest.param(LEGACY, marks=SLOW)])
def test_at_a_server_and_beside_oracles(tmp_path, trainer):
    rollouts, oracle, folder = ["2 banana", "4 tomato soup"], "9 right", save_foreign_teacher(tmp_path / "teacher")
    with serving(make_foreign_teacher(), make_byte_tokenizer(), names=[str(folder)]) as server:
        teacher = f"{OURS}.teacher.server={server.url}", f"{OURS}.teacher.temperature=1", f"{OURS}.opd.weight=0.5"
        command = SWITCH, FIRST_DIGIT, trainer, "actor_rollout_ref.rollout.n=2", *teacher
        run = train_on_queues(tmp_path, [row("mine", "A dish.", "9", oracle=oracle)], {"A dish.": rollouts}, *command)

    def opd(model, rows):
        return 0.5 * plain_opd_loss([r for r in rows if r["session"] < 2], lambda r: log_probs(model, r), 1)[0]

    assert_step(run, make_model().double(), plan_of("A dish.", rollouts, oracle), further_loss=opd)


@SLOW
def test_a_run_stops_if_the_teacher_can_judge_few_of_its_tokens(tmp_path):
    tokenizer = make_byte_tokenizer(spell("characters"))
    save_tiny_model(tmp_path / "teacher", make_teacher(vocab_size=len(tokenizer)), tokenizer)
    command = (
        SWITCH,
        FIRST_DIGIT,
        "actor_rollout_ref.rollout.n=2",
        f"{OURS}.teacher.path=teacher",
        f"{OURS}.opd.weight=1",
    )
    with pytest.raises(AssertionError, match=r"can judge only 4 of the step's 64 sampled tokens: 60 lie in chunks"):
        train_on_queues(
            tmp_path, [row("mine", "A", "9", oracle="9")], {"A": [f"{n}{'characters' * 3}" for n in (1, 2)]}, *command
        )


@pytest.mark.parametrize("setup", [[V1], pytest.param([LEGACY, TWO_RANKS], marks=SLOW)], ids=["v1", "legacy"])
def test_auto_distils_on_single_rollouts_and_then_frees_the_teacher_and_trains_on_rewards(tmp_path, setup):
    save_foreign_teacher(tmp_path / "teacher")
    write_inputs(tmp_path, ROWS)
    command = ["+orarl=[cpu,auto]", *TINY_RUN, *setup, CUSTOM_REWARD, KEEP_BARE, f"{OURS}.teacher.path=teacher"]
    command += ["data.train_batch_size=3", "actor_rollout_ref.rollout.n=4", "actor_rollout_ref.actor.use_kl_loss=true"]
    command += ["actor_rollout_ref.model.external_lib=[spy,freeing]", f"{OURS}.opd.lr=0.2", "trainer.logger=[console]"]
    command += ["trainer.total_training_steps=4", "trainer.save_freq=1", "trainer.default_local_dir=run"]
    run = run_verl(tmp_path, *command)
    assert run.status == 0, run.log[-8000:]

    model, rows = make_model().double(), real(run.calls("train", 1)[0])
    loss, _ = plain_opd_loss(rows, lambda each: log_probs(model, each), TEMPERATURE)
    assert_same_gradient(*run.gradients(1), gradient_of(loss, model))
    assert [len(real(run.calls("train", step)[0])) for step in (1, 2, 3)] == [3] * 3
    assert re.findall(r"step \d/4 \| (\w+)", run.log) == [*["distillation"] * 3, "RL"]
    assert run.log.count("Distillation ends after 3 steps") == 2
    assert [line["teachers"] for line in run.read("alive.jsonl")] == [1, 1, 1, 0]
    assert [line["rate"] for line in run.read("alive.jsonl")] == pytest.approx([0.05, 0.1, 0.2 * 2 / 3, 0.5])
    before, after = run.metrics(3), run.metrics(4)
    assert (after["orarl/oracle_rows_forced"], "opd/loss" in after, "orarl/groups" in before) == (3, False, False)
    assert after["actor/kl_loss"] < 1e-6 < before["actor/kl_loss"]  # The distilled model is the reference.
    saved = [json.loads((tmp_path / f"run/global_step_{n}/actor/orarl_stage.json").read_text()) for n in (2, 3)]
    assert [record["distillation"]["is_over"] for record in saved] == [False, True]


@SLOW
@pytest.mark.parametrize("step", [2, 3])
def test_a_resume_within_or_after_distillation_goes_on_as_the_run_did(tmp_path, step):
    save_foreign_teacher(tmp_path / "teacher")
    write_inputs(tmp_path, ROWS)
    command = ["+orarl=[cpu,auto]", *TINY_RUN, CUSTOM_REWARD, KEEP_BARE, f"{OURS}.teacher.path=teacher"]
    command += ["data.train_batch_size=3", "actor_rollout_ref.rollout.n=4", "actor_rollout_ref.actor.use_kl_loss=true"]
    command += ["trainer.total_training_steps=4", "trainer.save_freq=1", "trainer.default_local_dir=run"]
    names = "actor/grad_norm", "actor/kl_loss", "orarl/rollouts_per_prompt", "opd/lr"
    run = run_verl(tmp_path, *command)
    unbroken = [run.metrics(n).get(name, 0) for n in (3, 4) for name in names]
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text(str(step))
    run = run_verl(tmp_path, *command)
    assert run.status == 0, run.log[-8000:]
    assert [run.metrics(n).get(name, 0) for n in (3, 4) for name in names] == pytest.approx(unbroken, abs=1e-5)
