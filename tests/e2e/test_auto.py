"""RL steps of `+orarl=auto` on rollouts that are written down. A response's score is its first digit, out of 9."""

import json
from collections import defaultdict
from statistics import mean, stdev

import pytest
import torch

from tests.e2e.launching import LEGACY, PROBES, TINY_RUN, V1, run_verl, write_inputs
from tests.e2e.reference import RATE, model_after_update, real
from tests.plain_plan import plain_plan
from tests.tiny_model import make_model, make_tokenizer
from tests.verl_data import row


def failures(count, mark="f"):
    return [f"0 {mark}{number}" for number in range(count)]


WORKED, SUCCESS, THOUGHT = "9, as 3 * 3 = 9", "9 at last", "9? Thought shows it is 9"
ROWS = [
    *(row("mine", prompt, "9", oracle=WORKED) for prompt in ("Stuck.", "Varied.")),
    row("reasoning", "Watched.", "9", oracle=""),  # Its oracle is the bare `9`.
    *(row("math_dapo", prompt, "9", oracle="") for prompt in ("Never.", "Once.", "Solved.")),
    *(row("mine", f"Later {number}.", "9", oracle=WORKED) for number in range(6)),
]
STEPS = {
    1: {
        "Stuck.": failures(2),
        "Varied.": ["2 a", "7 bb"],
        "Watched.": [THOUGHT, "0 no"],
        "Never.": failures(8),
        "Once.": [SUCCESS, *failures(7)],
        "Solved.": [f"9 s{number}" for number in range(8)],
    },
    2: {**{f"Later {number}.": [f"{number} a", "9 b"] for number in range(6)}, "Never.": [*failures(7), "4 half"]},
    3: {  # The second epoch begins.
        "Stuck.": ["5 a", "5 b"],
        "Varied.": ["9 a", "9 b"],
        "Watched.": [f"{THOUGHT}.", f"{THOUGHT} "],
        "Never.": [*failures(3), "2 some"],
        "Once.": failures(2),  # Its own success is now its oracle.
        "Solved.": ["9 a", "9 b"],
    },
}
ORACLES = {
    1: {"Stuck.": WORKED, "Varied.": WORKED, "Watched.": "9"},
    2: {f"Later {number}.": WORKED for number in range(6)},
    3: {"Stuck.": WORKED, "Varied.": WORKED, "Once.": SUCCESS},
}
COMMAND = (
    "+orarl=[cpu,auto]",
    *TINY_RUN,
    "data.train_batch_size=6",
    "trainer.total_training_steps=3",
    "actor_rollout_ref.rollout.n=8",
    "actor_rollout_ref.model.external_lib=[spy,queued]",
    f"reward.custom_reward_function.path='{PROBES / 'script.py'}'",
    "trainer.save_freq=1",
    "trainer.default_local_dir=checkpoints",
)


def launch(folder, steps, *overrides):
    queues = defaultdict(list)
    for step in steps:
        for prompt, texts in STEPS[step].items():
            queues[prompt] += texts
    (folder / "queues.json").write_text(json.dumps(queues))
    run = run_verl(folder, *COMMAND, *overrides)
    assert run.status == 0, run.log[-8000:]
    return run


@pytest.fixture(scope="module", params=[V1, pytest.param(LEGACY, marks=pytest.mark.slow)])
def trainer(request):
    return request.param


@pytest.fixture(scope="module")
def run(tmp_path_factory, trainer):
    write_inputs(folder := tmp_path_factory.mktemp("auto"), ROWS)
    return launch(folder, STEPS, trainer)


def planned(step):
    """A group with an oracle follows the method's formulas, and any other is a group of GRPO. Weightless rows go."""
    advantages = {}
    for prompt, queue in STEPS[step].items():
        texts = list(queue)
        scores = [int(text[0]) / 9 for text in texts]
        if prompt in ORACLES[step]:
            texts.append(ORACLES[step][prompt])
            is_oracle = [False] * len(scores) + [True]
            kept = plain_plan([*scores, 1], [0] * len(texts), is_oracle, oracle_boost=4, boost_weight="shortfall")
        else:
            kept = {number: (score - mean(scores)) / (stdev(scores) + 1e-6) for number, score in enumerate(scores)}
        least = max(0.02 * max(map(abs, kept.values())), 1e-6)
        advantages |= {(prompt, texts[number]): value for number, value in kept.items() if abs(value) > least}
    return advantages


def trained(run, step):
    [update], decode = run.calls("train", step), make_tokenizer().decode
    rows = {(r["key"][0], decode(r["responses"][:-1])): r["advantages"][0] for r in real(update)}
    assert len(rows) == len(real(update))
    return rows


@pytest.mark.parametrize("step", STEPS)
def test_each_group_trains_on_the_planned_rows(run, step):
    assert trained(run, step) == pytest.approx(planned(step), abs=1e-5)


def test_the_gradient_is_that_of_those_rows(run):
    before, after = make_model(), model_after_update(run.calls("train", 1)[0])
    moves = [(old - new).flatten() / RATE for old, new in zip(before.parameters(), after.parameters(), strict=True)]
    torch.testing.assert_close(run.gradients(1)[0], torch.cat(moves).detach(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("step", "own", "returned"), [(1, 0, 0), (2, 0, 1), (3, 1, 0)])
def test_the_metrics_are_comparable_with_grpo_s_and_verl_s_dump_has_every_rollout(run, step, own, returned):
    metrics, groups = run.metrics(step), list(STEPS[step].values())
    assert (metrics["orarl/oracles_own"], metrics["orarl/prompts_returned"]) == (own, returned)
    assert metrics["orarl/rollouts_per_prompt"] == pytest.approx(mean(map(len, groups)))
    of_new_prompts = mean(mean(int(text[0]) / 9 for text in group) for group in groups[:6])
    assert (metrics["critic/score/mean"], metrics["critic/rewards/mean"]) == pytest.approx((of_new_prompts,) * 2)
    dumped = sorted((line["input"], line["output"]) for line in run.read(f"rollouts/{step}.jsonl"))
    assert dumped == sorted((prompt, text) for prompt, queue in STEPS[step].items() for text in queue)


def test_the_log_says_what_is_skipped_and_withheld_and_why_and_what_to_do(run):
    assert run.log.count("imitates nothing, because no data source has the 32 samples") == 2  # and in the last block
    assert run.log.count("3 of 3 oracles of math_dapo are bare answers, and are withheld because this is maths") == 1
    assert run.log.count("1 of 1 oracles of reasoning are bare answers, and are withheld because the model's") == 1
    assert "orarl teacher generate" in run.log


@pytest.mark.slow
def test_a_resumed_run_remembers_the_successes_the_visits_and_the_watch_s_evidence(run, trainer, tmp_path):
    write_inputs(tmp_path, ROWS)
    saved = f"trainer.resume_from_path='{run.folder / 'checkpoints/global_step_1'}'"
    resumed = launch(tmp_path, [2, 3], trainer, "trainer.resume_mode=resume_path", saved)
    for step in (2, 3):
        assert trained(resumed, step) == pytest.approx(planned(step), abs=1e-5)
    assert resumed.metrics(3)["orarl/oracles_bare"] == 4
