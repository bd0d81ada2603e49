"""Every way in which a reward function fails costs one row, and a resume costs no line of the logs."""

import json

import pytest

from tests.e2e.launching import LEGACY, PROBES, V1
from tests.e2e.scripting import SWITCH, assert_step, plan_of, train_on_queues
from tests.tiny_model import make_model
from tests.verl_data import row

GROUPS = {  # each prompt's oracle, and its rollouts
    "a": ("9 yes", ["none", "1 a", "5 b", "nan"]),
    "b": ("nan", ["2 a", "text", "7 b", "hang"]),
    "c": ("9 yes", ["raise", "none", "nan", "text"]),
    "d": ("2 poor", ["9 a", "1 b", "4 c", "3 d"]),
}
ROWS = [row("mine", prompt, "x", oracle=oracle, index=n) for n, (prompt, (oracle, _)) in enumerate(GROUPS.items())]
COMMAND = (
    SWITCH,
    f"reward.custom_reward_function.path='{PROBES / 'failing.py'}'",
    "actor_rollout_ref.rollout.n=4",
    "++algorithm.orarl.time.reward_timeout=10",
    "trainer.save_freq=1",
    "trainer.default_local_dir=checkpoints",
)


def launch(folder, *overrides):
    return train_on_queues(folder, ROWS, {prompt: texts for prompt, (_, texts) in GROUPS.items()}, *COMMAND, *overrides)


@pytest.fixture(scope="module", params=[V1, pytest.param(LEGACY, marks=pytest.mark.slow)])
def trainer(request):
    return request.param


@pytest.fixture(scope="module")
def run(tmp_path_factory, trainer):
    return launch(tmp_path_factory.mktemp("failing"), trainer)


def test_the_other_rows_train_as_if_alone_and_a_beaten_oracle_does_not(run):
    a, b, d = sorted({prompt for prompt, _ in run.rollouts(1)})
    expected = plan_of(a, ["1 a", "5 b"], "9 yes") | plan_of(b, ["2 a", "7 b"]) | plan_of(d, GROUPS["d"][1])
    assert_step(run, make_model().double(), expected)


def test_each_loss_is_counted_and_named(run):
    metrics = run.metrics(1)
    counted = "rollouts_lost", "groups_left_out", "oracles_rejected", "oracles_beaten"
    assert [metrics[f"orarl/{name}"] for name in counted] == [8, 1, 1, 1]
    assert metrics["critic/score/mean"] == pytest.approx(32 / 72)
    for cause in ("returned None", "returned nan", "returned '1.0'", "gave no score within 10 s", "raised ValueError"):
        assert f"] is left out, because the reward function {cause}" in run.log
    assert "A response to [mine, index 1, prompt 'b']" in run.log


@pytest.mark.slow
def test_a_resume_keeps_the_earlier_steps_of_both_logs(run, trainer):
    logs = [run.folder / name for name in ("metrics.jsonl", "metrics.groups.jsonl")]
    before = [log.read_text() for log in logs]
    for log, text in zip(logs, before, strict=True):  # as if the run had died in step 3, after its checkpoint of step 1
        log.write_text(text + json.dumps({"step": 2}) + '\n{"step": 3, "da')
    launch(run.folder, trainer, "trainer.total_training_steps=2")
    for log, text in zip(logs, before, strict=True):
        assert log.read_text().startswith(text)
        assert [(line["step"], len(line) > 1) for line in run.read(log.name)] == [(1, True), (2, True)]
