import pytest

from tests.easyr1.launching import ACTOR, SPIED, train
from tests.easyr1.test_scripted import SELECTED, texts
from tests.plain_plan import plain_plan

REWARD = """
def main(rows):
    failures = {"none": None, "nan": float("nan"), "text": "1.0"}
    responses = [row["response"] for row in rows]
    return [{"overall": failures[text] if text in failures else int(text[0]) / 9} for text in responses]
"""
SIZES = [f"{ACTOR}.micro_batch_size_per_device_for_{name}=4" for name in ("update", "experience")]
SCRIPT = {"First.": ["none", "1 a", "5 b", "nan"], "Second.": ["2 a", "text", "7 b", "raise"]}


def test_a_response_without_a_score_costs_only_its_row(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    records = [{"prompt": "First.", "answer": "9 yes"}, {"prompt": "Second.", "answer": "nan"}]
    settings = "worker.reward.reward_function=reward.py", "worker.rollout.n=4", "data.max_prompt_length=40"
    run = train(tmp_path, records, *SPIED, SELECTED, *settings, *SIZES, script=SCRIPT)
    rows = [("First.", "1 a"), ("First.", "5 b"), ("First.", "9 yes"), ("Second.", "2 a"), ("Second.", "7 b")]
    kept = plain_plan([int(text[0]) / 9 for _, text in rows], [0, 0, 0, 1, 1], [text == "9 yes" for _, text in rows])
    [update] = run.updates()
    assert {texts(row): row["advantage"] for row in update} == pytest.approx({rows[n]: kept[n] for n in kept}, abs=1e-6)
    metrics = run.steps[1]
    assert (metrics["orarl/rollouts_lost"], metrics["orarl/oracles_rejected"]) == (4, 1)
    assert metrics["reward/overall"] == pytest.approx(15 / 36)
    assert "the response 'text' is left out, because the reward function returned '1.0'" in run.log
