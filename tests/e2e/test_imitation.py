"""The first stage of `+orarl=auto`, through the real trainers. A response's score is its first digit, out of 9.

The sampler's responses are written down. A held-back prompt gets its first before the stage, and its second afterwards.
"""

import json
import shutil
from collections import Counter

import pytest
import torch

from orarl.toolkit.report.logs import find_runs
from tests.e2e.launching import LEGACY, TINY_RUN, V1, run_verl, write_inputs
from tests.e2e.reference import RATE, assert_scored_by, log_probs, real
from tests.e2e.scripting import FIRST_DIGIT, policy_loss
from tests.plain_objective import gradient_of
from tests.tiny_model import make_model, make_tokenizer, response_log_probs
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient

ORACLE, RISES, FALLS, SUCCEEDS = "9, as 3 * 3 = 9", ["0 a", "7 b"], ["5 a", "1 b"], ["9 a", "9 b"]
COMMAND = (
    *TINY_RUN,
    FIRST_DIGIT,
    "actor_rollout_ref.model.external_lib=[spy,queued,imitated]",
    "actor_rollout_ref.rollout.n=4",
    "actor_rollout_ref.actor.use_kl_loss=true",
    "actor_rollout_ref.actor.kl_loss_coef=0",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4",
    "++actor_rollout_ref.actor.optim.override_optimizer_config={momentum:0.5}",  # It shows a stale optimizer.
    "++algorithm.orarl.imitation={lr:0.3,batch_size:4}",
    "data.train_batch_size=2",
    "trainer.default_local_dir=checkpoints",
    "trainer.val_before_train=true",
)
MOST_ROWS = 2 * 2 * 4


def launch(folder, sources, *overrides, presets="cpu,auto", status=0, **variables):
    """`sources` maps each data source to its responses and its oracle. Each has 36 prompts."""
    rows = [row(name, f"{name} {n}?", "9", oracle=oracle) for name, (_, oracle) in sources.items() for n in range(36)]
    write_inputs(folder, rows, [row("validation", "Validation.", "9", oracle="")])
    queues = {each["prompt"][0]["content"]: sources[each["data_source"]][0] for each in rows}
    (folder / "queues.json").write_text(json.dumps(queues | {"Validation.": ["3"]}))
    run = run_verl(folder, f"+orarl=[{presets}]", *COMMAND, *overrides, **variables)
    assert run.status == status, run.log[-8000:]
    return run


def imitated(run):
    """Return each update's rate and its rows on all ranks."""
    ranks = [run.read(path.name) for path in sorted(run.folder.glob("imitated-*.jsonl"))]
    return [(shares[0]["rate"], [r for share in shares for r in share["rows"]]) for shares in zip(*ranks, strict=True)]


def imitate_plainly(updates):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 1, momentum=0.5)
    for rate, rows in updates:
        optimizer.param_groups[0]["lr"] = rate
        (-torch.cat([response_log_probs(model, *each) for each in rows]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def texts(updates):
    return [
        tuple(make_tokenizer().batch_decode(each, skip_special_tokens=True)) for _, rows in updates for each in rows
    ]


MIXTURE = {"hard": (RISES, ORACLE), "easy": (SUCCEEDS, ORACLE)}
SAVING = "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=2"
TWO_RANKS = "trainer.n_gpus_per_node=2"


@pytest.fixture(scope="module", params=[(V1,), pytest.param((LEGACY, TWO_RANKS), marks=pytest.mark.slow)], ids=str)
def setting(request):
    return request.param


@pytest.fixture(scope="module")
def kept(tmp_path_factory, setting):
    return launch(tmp_path_factory.mktemp("kept"), MIXTURE, *setting, *SAVING)


def test_it_imitates_the_oracles_of_the_source_that_needs_it_within_the_limit_and_without_the_held_back(kept):
    rows = texts(imitated(kept))
    assert len(rows) == len(set(rows)) == MOST_ROWS
    assert Counter((prompt.split()[0], response) for prompt, response in rows) == {("hard", ORACLE): MOST_ROWS}
    record = kept.metrics(1)
    scores = [record[f"imitation/{name}/score_{when}"] for name in MIXTURE for when in ("before", "after")]
    assert scores == pytest.approx([0, 7 / 9, 1, 1])  # A prompt that was also imitated would not change these.
    assert (record["imitation/kept"], record["imitation/rows"]) == (1, MOST_ROWS)
    assert "easy scores 1.000 on 16 held-back prompts, and is not imitated, because the model mostly" in kept.log


def test_the_first_validation_comes_before_it(kept):
    assert kept.metrics(0)["val-core/validation/acc/mean@1"] == pytest.approx(3 / 9)
    assert "imitation/rows" not in kept.metrics(0)


def test_rl_goes_on_from_the_imitated_model_with_it_as_the_reference_and_with_a_fresh_optimizer(kept):
    model = imitate_plainly(imitated(kept))
    [first], [second] = kept.calls("train", 1), kept.calls("train", 2)
    assert_scored_by(model, real(first) + real(second), "ref_log_prob")
    policy_loss(model, first).backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    model.zero_grad()
    assert_same_gradient(*kept.gradients(2), gradient_of(policy_loss(model, second), model))


def test_a_resumed_run_has_the_imitated_reference_and_does_not_imitate_again(kept, setting, tmp_path):
    saved = f"trainer.resume_from_path='{kept.folder / 'checkpoints/global_step_1'}'"
    resumed = launch(tmp_path, MIXTURE, *setting, *SAVING, "trainer.resume_mode=resume_path", saved)
    assert not imitated(resumed)
    assert_scored_by(imitate_plainly(imitated(kept)), real(*resumed.calls("train", 2)), "ref_log_prob")
    for run in (kept, resumed):  # Each keeps its own copy, and nothing else of the stage.
        assert [path.name.partition("-")[2] for path in (run.folder / "checkpoints/imitation").iterdir()] == [
            "reference"
        ]


@pytest.mark.slow
def test_a_run_that_dies_in_the_stage_resumes_there_and_can_still_restore_the_start(kept, setting, tmp_path):
    sources = MIXTURE | {"hard": (FALLS, ORACLE)}
    died = launch(tmp_path, sources, *setting, *SAVING, status=1, PROBE_DIE_AFTER="2")
    assert len(imitated(died)) == 2
    resumed = launch(tmp_path, sources | {"hard": (FALLS[::-1], ORACLE)}, *setting, *SAVING)
    assert imitated(resumed) == imitated(kept)
    assert resumed.metrics(1)["imitation/kept"] == 0
    [rows] = resumed.calls("train", 1)
    assert_same_gradient(*resumed.gradients(1), gradient_of(policy_loss(model := make_model(), rows), model))


@pytest.mark.slow
def test_a_checkpoint_without_a_record_of_the_stage_resumes_in_rl(kept, setting, tmp_path):
    shutil.copytree(kept.folder / "checkpoints/global_step_1", saved := tmp_path / "global_step_1")
    for name in ("orarl_stage.json", "orarl_visits.pt"):  # Release 0.4.0 wrote neither.
        (saved / "actor" / name).unlink()
    resumed = launch(
        tmp_path, MIXTURE, *setting, "trainer.resume_mode=resume_path", f"trainer.resume_from_path='{saved}'"
    )
    assert not imitated(resumed)
    assert_scored_by(make_model(), real(*resumed.calls("train", 2)), "ref_log_prob")


@pytest.mark.slow
def test_the_asynchronous_trainer_samples_its_first_groups_only_after_the_stage(tmp_path):
    run = launch(tmp_path, MIXTURE, "trainer.v1.trainer_mode=colocate_async", "trainer.total_training_steps=1")
    assert (run.metrics(1)["imitation/kept"], run.metrics(1)["imitation/hard/score_after"]) == pytest.approx((1, 7 / 9))
    assert_scored_by(imitate_plainly(imitated(run)), real(*run.calls("train")), "ref_log_prob")


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [V1, LEGACY])
def test_a_time_limit_ends_the_run_with_a_validation_and_a_checkpoint(tmp_path, trainer):
    endless = "trainer.total_training_steps=100000", "trainer.total_epochs=100000", "trainer.save_freq=100000"
    endless += ("actor_rollout_ref.actor.optim.lr=1e-3",)  # The usual rate would diverge within the time.
    run = launch(tmp_path, MIXTURE, trainer, *endless, "++algorithm.orarl.time={limit:15,validations:3}")
    [logged] = find_runs([tmp_path / "metrics.jsonl"])
    last = max(logged.steps)
    assert (max(logged.validation), len(logged.timeline), run.metrics(1)["imitation/kept"]) == (last, 4, 1)
    assert (tmp_path / "checkpoints/latest_checkpointed_iteration.txt").read_text() == str(last)


FSDP_1 = ("actor_rollout_ref.model.use_remove_padding=false", TWO_RANKS)
FSDP_1 += tuple(
    f"++actor_rollout_ref.{role}.fsdp_config.{key}"
    for role in ("actor", "ref")
    for key in ("model_dtype=fp32", "mixed_precision.param_dtype=fp32")
)
FSDP_1 += ("actor_rollout_ref.rollout.name=vllm", "actor_rollout_ref.rollout.tensor_model_parallel_size=1")
ENGINES = [("cpu,auto", ()), pytest.param("rehearsal,auto", FSDP_1, marks=pytest.mark.slow)]


@pytest.mark.parametrize(("presets", "engine"), ENGINES, ids=["fsdp2", "fsdp on two ranks"])
def test_a_fall_of_a_source_without_oracles_restores_the_start_and_sets_the_oracles_aside(tmp_path, presets, engine):
    run = launch(tmp_path, {"hard": (RISES, ORACLE), "other": (FALLS, "0 is rejected")}, *engine, presets=presets)
    assert "The starting weights are restored, because the reward clearly fell on other." in run.log
    assert (len(texts(imitated(run))), run.metrics(1)["imitation/kept"], run.metrics(1)["orarl/oracles_bare"]) == (
        16,
        0,
        2,
    )
    [rows], model = run.calls("train", 1), make_model()
    assert {make_tokenizer().decode(r["responses"][:-1]) for r in real(rows)} == set(RISES)
    assert_scored_by(model, real(rows), "ref_log_prob")
    assert_same_gradient(*run.gradients(1), gradient_of(policy_loss(model, rows), model))


def test_a_fall_that_lasts_ends_the_stage_early(tmp_path):
    allowance = "actor_rollout_ref.rollout.n=32", "++algorithm.orarl.imitation.lr=0.05"  # 128 rows
    run = launch(tmp_path, {"hard": (["5 a", "1 b", "1 c", "9 d"], ORACLE)}, *allowance)
    record = run.metrics(1)
    assert (len(texts(imitated(run))), record["imitation/kept"]) == (96, 0)  # It looks after 48 rows and after 96.
    assert record["imitation/hard/score_after"] == pytest.approx(1 / 9)
    [rows] = run.calls("train", 1)
    assert_same_gradient(*run.gradients(1), gradient_of(policy_loss(model := make_model(), rows), model))


@pytest.mark.slow
def test_fsdp_1_hands_the_imitated_weights_to_its_reference(tmp_path):
    run = launch(tmp_path, MIXTURE, *FSDP_1, presets="rehearsal,auto")
    assert_scored_by(imitate_plainly(imitated(run)), real(*run.calls("train", 2)), "ref_log_prob")


@pytest.mark.slow
@pytest.mark.parametrize(("presets", "engine"), ENGINES, ids=["fsdp2", "fsdp on two ranks"])
def test_under_lora_the_reference_is_the_imitated_adapter_also_after_a_resume(tmp_path, presets, engine):
    lora = "actor_rollout_ref.model.lora_rank=4", "++algorithm.orarl.speed.skip_old_pass=false", *engine, *SAVING
    sources = {"hard": (RISES * 2, ORACLE)}
    run = launch(tmp_path, sources, *lora, "data.train_max_samples=36", presets=presets)
    first, second = (real(*run.calls("train", step)) for step in (1, 2))
    for each in first:
        assert each["ref_log_prob"] == pytest.approx(each["old_log_probs"], abs=1e-5)
        assert each["ref_log_prob"] != pytest.approx(log_probs(make_model(), each).tolist(), abs=1e-3)
    assert all(each["ref_log_prob"] != pytest.approx(each["old_log_probs"], abs=1e-3) for each in second)

    (again := tmp_path / "again").mkdir()
    saved = f"trainer.resume_from_path='{tmp_path / 'checkpoints/global_step_1'}'"
    resumed = launch(again, sources, *lora, "trainer.resume_mode=resume_path", saved, presets=presets)
    expected = {(*each["prompts"], *each["responses"]): each["ref_log_prob"] for each in second}
    for each in real(*resumed.calls("train", 2)):
        assert each["ref_log_prob"] == pytest.approx(expected[(*each["prompts"], *each["responses"])], abs=1e-5)


@pytest.mark.parametrize("trainer", [V1, pytest.param(LEGACY, marks=pytest.mark.slow)])
def test_sft_then_grpo_is_one_launch_that_samples_nothing_in_its_first_steps(tmp_path, trainer):
    overrides = (
        "algorithm.adv_estimator=grpo",
        "++algorithm.orarl.imitation.share=0.5",
        "trainer.total_training_steps=4",
    )
    run = launch(tmp_path, {"hard": (RISES, ORACLE)}, *overrides, trainer, "trainer.test_freq=2", presets="cpu")
    assert texts(imitated(run)) == [(f"hard {number}?", ORACLE) for number in range(4)]
    assert sorted(path.name for path in (tmp_path / "rollouts").iterdir()) == ["3.jsonl", "4.jsonl"]
    [rows], model = run.calls("train", 3), imitate_plainly(imitated(run))
    assert Counter(each["key"][0] for each in real(rows)) == {"hard 4?": 4, "hard 5?": 4}
    assert_scored_by(model, real(rows), "ref_log_prob")
    validated = [line["step"] for line in run.read("metrics.jsonl") if "val-core/validation/acc/mean@1" in line["data"]]
    assert validated == [0, 2, 4]
