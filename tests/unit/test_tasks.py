import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orarl import OraRLError, compute_score, oracle_text, register_task
from orarl.tasks.registry import TASKS

TASK = "temporal_grounding"


def score(response, truth):
    return compute_score(TASK, response, truth, {})["score"]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("<answer>2 to 6</answer>", 1),
        (" <answer> 2.0 and 4 </answer>\n", 0.5),
        ('<answer>{"time": [4, 10]}</answer>', 0.25),
        ("<think>not <answer>0 to 1</answer></think>\n<answer>2 to 6</answer>", 1),
        ("<answer>6 to 9</answer>", 0),
        ("<answer>6 to 2</answer>", 0),
        ("<answer>2s to 6s</answer>", 0),
        ("2 to 6", 0),
        ("It is <answer>2 to 6</answer>", 0),
        ("<answer>2 to 6</answer><answer>2 to 6</answer>", 0),
        ("<answer>{'time': [2, 6]}</answer>", 0),
        ('<answer>{"time": [2, Infinity]}</answer>', 0),
        pytest.param("<answer>" + "[" * 100_000 + "</answer>", 0, id="deep brackets"),
        pytest.param(f"<answer>2 to {'9' * 5000}</answer>", 0, id="huge number"),
    ],
)
def test_the_reward_is_the_iou_of_a_well_formed_answer(response, expected):
    assert score(response, [2, 6]) == expected


@pytest.mark.parametrize(
    "truth",
    [
        [3, 7.5],
        [7.5, 3.0],
        ["3", "7.5"],
        np.array([3, 7.5]),
        [[3, 7.5], [9, 12]],
        {"time": [3, 7.5]},
        {"start": 3, "end": 7.5, "time": None},
        "{'start': 3, 'end': 7.5}",
        "(3, 7.5)",
        "3 - 7.5",
        "<answer>3 to 7.5</answer>",
        "```json\n[3, 7.5]\n```",
    ],
)
def test_every_form_of_an_annotation_gives_the_same_oracle(truth):
    assert oracle_text(TASK, truth, None) == "<answer>3 to 7.5</answer>"


def test_the_best_window_counts():
    assert score("<answer>9 to 12</answer>", [[0, 2], [9, 15]]) == 0.5


@given(st.lists(st.floats(0, 1e22), min_size=2, max_size=2))
def test_every_oracle_scores_one(span):
    assert score(oracle_text(TASK, json.dumps(span), {}), span) == 1


@given(st.text() | st.text("0123456789. toand").map("<answer>{}</answer>".format))
def test_any_response_scores_within_the_range(response):
    assert 0 <= score(response, [2, 6]) <= 1


@pytest.mark.parametrize("truth", [None, "", "soon", [1], [1, 2, 3], [-1, 2], [0, float("nan")], {"start": 1}])
def test_an_unusable_annotation_is_reported_without_raising(truth):
    with pytest.warns(UserWarning, match="unusable"):
        assert compute_score(TASK, "<answer>0 to 1</answer>", truth, {}) == {"score": 0, "annotation_ok": 0}
    with pytest.warns(UserWarning, match="no oracle"):
        assert oracle_text(TASK, truth, {}) == ""


def test_real_annotations_score_one(shared_file):
    rows = [json.loads(line) for line in shared_file("data/qvhighlights.jsonl").read_text().splitlines()]
    windows = [row["relevant_windows"] for row in rows]
    assert {score(oracle_text(TASK, truth, {}), truth) for truth in windows} == {1}


def test_a_registered_task_scores_and_writes_oracles(monkeypatch):
    with pytest.raises(OraRLError, match="Did you mean temporal_grounding"):
        compute_score("temporal-grounding", "", "", {})
    monkeypatch.setitem(TASKS, "shout", None)  # removes the name again afterwards
    register_task("shout", score=lambda response, word: response == word.upper(), oracle=str.upper)
    assert oracle_text("shout", "hi", None) == "HI"
    assert [compute_score("shout", response, "hi", None)["score"] for response in ("HI", "hi")] == [1, 0]
