"""verl's tool loop, with oracles that are lists of messages."""

import json
import subprocess
import sys

import pytest
import torch

from orarl.cli.main import main
from tests.e2e.launching import LEGACY, PROBES, V1, run_verl
from tests.e2e.reference import TEMPERATURE, real
from tests.e2e.scripting import SWITCH, assert_step, counted, plan_of, train_on_queues
from tests.plain_objective import gradient_of, picked
from tests.tiny_model import (
    make_model,
    make_teacher,
    make_tokenizer,
    response_log_probs,
    response_logits,
    save_tiny_model,
)
from tests.verl_data import row
from tests.whole_batch import assert_same_gradient

TOOLS = PROBES / "tools.py"


def call(a, b):
    return f'<tool_call>{{"name":"add","arguments":{{"a":{a},"b":{b}}}}}</tool_call>'


def dialogue(*turns):
    """As JSON, with a recorded answer of the tool that the real one must replace."""
    messages = [m for turn in turns for m in ({"role": "assistant", "content": turn}, {"role": "tool", "content": "?"})]
    return json.dumps(messages[:-1])


ROLLOUTS = [[call(1, 1), "So 2"], ["Maybe 6"], [call(1, 2), "Then 0"]]
ORACLES = {
    "One call.": dialogue(call(4, 5), "It is 9"),
    "Two calls.": dialogue(call(1, 3), call(4, 5), "Both give 9"),
    "Whole conversation.": json.dumps([{"role": "user", "content": "?"}, *json.loads(dialogue(call(2, 7), "Is 9"))]),
    "Bare answer.": "9",
    "Ends early.": dialogue("No call 1", "It is 9"),
    "Single turn.": "Plainly 9",
}
ROWS = [
    row("mine", prompt, "9", oracle=oracle)
    | {"agent_name": "single_turn_agent" if prompt == "Single turn." else "tool_agent"}
    for prompt, oracle in ORACLES.items()
]
QUEUES = dict.fromkeys(ORACLES, ROLLOUTS) | {"Single turn.": ["A 2", "B 6", "C 0"]}
COMMAND = (
    SWITCH,
    f"reward.custom_reward_function.path='{TOOLS}'",
    f"actor_rollout_ref.rollout.multi_turn.function_tool_path='{TOOLS}'",
    "actor_rollout_ref.rollout.multi_turn.enable=true",
    "actor_rollout_ref.rollout.n=3",
    "data.max_response_length=200",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4",
    "++algorithm.orarl.teacher.path=teacher",
    "++algorithm.orarl.opd.weight=0.5",
    "++algorithm.orarl.anchor.weight=0.2",
)


def last_digit(text):
    return int(text[-1]) / 9


def teacher_terms(model, rows):
    """OPD on the rollouts' own tokens, and the anchor on those of every row."""
    teacher, opd, anchor = make_teacher().double().requires_grad_(False), [], []
    for each in rows:
        ours, theirs = (
            (response_logits(m, each["prompts"], each["responses"]) / TEMPERATURE).log_softmax(-1)
            for m in (model, teacher)
        )
        anchor.append(counted(each, (theirs.exp() * (theirs - ours)).sum(-1)))
        if each["session"] < 3:
            student, taught = picked(ours, each["responses"]), picked(theirs, each["responses"])
            opd.append(counted(each, -(taught - student.detach()).clamp(-10, 10) * student))
    return 0.5 * torch.cat(opd).mean() + 0.2 * torch.cat(anchor).mean()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param([V1], id="v1"),
        pytest.param([LEGACY, "trainer.n_gpus_per_node=2"], id="legacy", marks=pytest.mark.slow),
    ],
)
def run(tmp_path_factory, request):
    save_tiny_model((folder := tmp_path_factory.mktemp("tools")) / "teacher", make_teacher())
    return train_on_queues(folder, ROWS, QUEUES, *COMMAND, *request.param)


def test_only_the_assistant_s_tokens_train_under_every_term(run):
    rollouts = ["".join(turns) for turns in ROLLOUTS]
    oracles = {
        "One call.": f"{call(4, 5)}It is 9",
        "Two calls.": f"{call(1, 3)}{call(4, 5)}Both give 9",
        "Whole conversation.": f"{call(2, 7)}Is 9",
        "Ends early.": None,
    }
    expected = plan_of("Single turn.", QUEUES["Single turn."], "Plainly 9", last_digit)
    for prompt, oracle in oracles.items():
        expected |= plan_of(prompt, rollouts, oracle, last_digit)
    expected |= plan_of("Bare answer.", rollouts, None, last_digit)
    assert_step(run, make_model().double(), expected, further_loss=teacher_terms)
    assert "shared_prompt is on" in run.log


def test_the_real_tool_answers_the_oracle_s_calls(run):
    [oracle] = [each for each in real(run.calls("train", 1)[0]) if each["key"] == ("Two calls.", 3)]
    answers = [token for token, own in zip(oracle["responses"], oracle["response_mask"], strict=True) if not own]
    assert make_tokenizer().decode(answers) == "<turn>sum 4<end><turn><turn>sum 9<end><turn>"


def test_the_log_explains_each_sample_that_has_no_oracle(run):
    assert (run.metrics(1)["orarl/oracles_bare"], run.metrics(1)["orarl/oracles_rejected"]) == (1, 1)
    assert "1 of 6 samples of mine have no oracle, because an agent loop replays only a list of messages" in run.log
    assert "The agent loop ended after 1 of the oracle's 2 turns" in run.log


@pytest.mark.slow
def test_the_recipe_teaches_a_small_model_to_call_the_calculator(tmp_path):
    assert main(["recipes", "calculator", "--out", str(tmp_path)]) == 0
    subprocess.run([sys.executable, "calculator.py"], cwd=tmp_path, check=True)
    command = "--config-name", "calculator", "+orarl=cpu", "trainer.logger=[file]"
    run = run_verl(tmp_path, *command, seconds=3600)  # It takes over 20 minutes on one slow core.
    assert run.status == 0, run.log[-8000:]
    before, after = (run.metrics(step)["val-core/calculator/reward/mean@1"] for step in (0, 16))
    assert (before, after > 0.8) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [V1, LEGACY])
def test_the_first_stage_imitates_only_the_assistant_s_tokens_of_a_dialogue(run, trainer, tmp_path):
    command = [word for word in COMMAND if "algorithm.orarl" not in word]
    imitated = train_on_queues(tmp_path, ROWS, QUEUES, *command, trainer, presets=["sft"])
    model, oracles = make_model().double(), [each for each in real(*run.calls("train", 1)) if each["session"] == 3]
    assert len(oracles) == 4 == imitated.metrics(1)["imitation/rows"]
    own = [counted(each, response_log_probs(model, each["prompts"], each["responses"])) for each in oracles]
    assert_same_gradient(*imitated.gradients(), gradient_of(-torch.cat(own).mean(), model))
