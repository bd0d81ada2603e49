"""Two steps of `+orarl=auto` on rollouts that are written down. A response's score is its first digit, out of 9."""

import json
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


WORKED, FIRST_SUCCESS = "9 by working", "9 at last"
ROWS = [
    row("mine", "Stuck.", "9", oracle=WORKED),
    row("mine", "Varied.", "9", oracle=WORKED),
    row("reasoning", "Watched.", "9", oracle=""),  # Its oracle is the bare `9`.
    *(row("math_dapo", prompt, "9", oracle="") for prompt in ("Third round.", "Never.", "Slow.")),
]
STEPS = {
    1: {
        "Stuck.": failures(4),
        "Varied.": ["2 a", "7 bb", "5 c", "0 d"],
        "Watched.": ["9 after much thought", "9 with more thought", "5 with some thought", "0 no"],
        "Third round.": [*failures(11), FIRST_SUCCESS],
        "Never.": [*failures(15), "4 half"],
        "Slow.": ["9 late|Third round.", *failures(3)],
    },
    2: {
        "Stuck.": ["5 a", "5 b", "5 c", "5 d"],
        "Varied.": ["9 a", "9 b", "9 c", "9 d"],
        "Watched.": ["9 again", *failures(3)],
        "Third round.": failures(4),
        "Never.": [*failures(5), "9 now", *failures(2, "g")],
        "Slow.": ["3 a", "0 b", "6 c", "0 d"],
    },
}
ORACLES = {
    1: {"Stuck.": WORKED, "Varied.": WORKED},
    2: {"Stuck.": WORKED, "Varied.": WORKED, "Third round.": FIRST_SUCCESS, "Slow.": "9 late"},
}
COMMAND = (
    "+orarl=[cpu,auto]",
    *TINY_RUN,
    f"data.train_batch_size={len(ROWS)}",
    "actor_rollout_ref.rollout.n=8",
    "actor_rollout_ref.model.external_lib=[spy,queued]",
    f"reward.custom_reward_function.path='{PROBES / 'script.py'}'",
    "trainer.save_freq=1",
    "trainer.default_local_dir=checkpoints",
)


def launch(folder, steps, *overrides):
    queues = {prompt: [text for step in steps for text in STEPS[step][prompt]] for prompt in STEPS[1]}
    (folder / "queues.json").write_text(json.dumps(queues))
    run = run_verl(folder, *COMMAND, *overrides)
    assert run.status == 0, run.log[-8000:]
    return run


@pytest.fixture(scope="module", params=[V1, pytest.param(LEGACY, marks=pytest.mark.slow)])
def trainer(request):
    return request.param


@pytest.fixture(scope="module")
def run(tmp_path_factory, trainer):
    """It ends only if a group's further rounds begin while the group `Slow.` is still in its first."""
    write_inputs(folder := tmp_path_factory.mktemp("auto"), ROWS)
    return launch(folder, (1, 2), trainer)


def planned(step):
    """A group with an oracle follows the method's formulas, and any other is a group of GRPO."""
    advantages = {}
    for prompt, queue in STEPS[step].items():
        texts = [text.partition("|")[0] for text in queue]
        scores = [int(text[0]) / 9 for text in texts]
        if prompt in ORACLES[step]:
            texts.append(ORACLES[step][prompt])
            is_oracle = [False] * len(scores) + [True]
            kept = plain_plan([*scores, 1], [0] * len(texts), is_oracle, oracle_boost=4, boost_weight="shortfall")
        else:
            kept = {number: (score - mean(scores)) / (stdev(scores) + 1e-6) for number, score in enumerate(scores)}
        advantages |= {(prompt, texts[number]): value for number, value in kept.items()}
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


@pytest.mark.parametrize(("step", "own", "stored"), [(1, 0, 3), (2, 2, 4)])
def test_the_metrics_and_verl_s_dump_cover_every_round(run, step, own, stored):
    metrics, sampled = run.metrics(step), [text.partition("|")[0] for queue in STEPS[step].values() for text in queue]
    assert metrics["orarl/rollouts_per_prompt"] == pytest.approx(len(sampled) / len(ROWS))
    counts = [metrics[f"orarl/{name}"] for name in ("oracles_bare", "oracles_own", "successes_stored")]
    assert counts == [4, own, stored]
    dumped = {(line["input"], line["output"]) for line in run.read(f"rollouts/{step}.jsonl")}
    assert dumped == {(prompt, text.partition("|")[0]) for prompt, queue in STEPS[step].items() for text in queue}
    assert metrics["response_length/mean"] == pytest.approx(mean(len(text) + 1 for text in sampled))


def test_the_log_says_once_how_many_are_withheld_and_why_and_what_to_do(run):
    assert run.log.count("3 of 3 oracles of math_dapo are bare answers, and are withheld because this is maths") == 1
    assert run.log.count("1 of 1 oracles of reasoning are bare answers, and are withheld because most of") == 1
    assert "orarl teacher generate" in run.log


@pytest.mark.slow
def test_a_resumed_run_remembers_the_successes_and_the_watch_s_verdict(run, trainer, tmp_path):
    write_inputs(tmp_path, ROWS)
    saved = f"trainer.resume_from_path='{run.folder / 'checkpoints/global_step_1'}'"
    resumed = launch(tmp_path, [2], trainer, "trainer.resume_mode=resume_path", saved)
    assert trained(resumed, 2) == pytest.approx(planned(2), abs=1e-5)
    assert resumed.metrics(2)["orarl/oracles_bare"] == 4
