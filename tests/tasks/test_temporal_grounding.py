import json

import numpy as np
import pytest

from orarl import compute_score, oracle_text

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


@pytest.mark.parametrize(
    ("truth", "oracle"),
    [
        ([12345.67, 1234567], "12345.67 to 1234567"),
        ([4, 4], "4 to 4"),
        (["1:05.5", "0:01:10,250"], "65.5 to 70.25"),
        ("0:03 \u2013 1:00", "3 to 60"),
        ("3s to 7.5 seconds", "3 to 7.5"),
        (["3,5", "7"], "3.5 to 7"),
        (["1,200.25", "1.300,5"], "1200.25 to 1300.5"),
    ],
)
def test_an_oracle_loses_no_digit_and_scores_one(truth, oracle):
    assert oracle_text(TASK, truth) == f"<answer>{oracle}</answer>"
    assert score(f"<answer>{oracle}</answer>", truth) == 1


@pytest.mark.parametrize(
    "truth", [None, "", "soon", [1], [1, 2, 3], [-1, 2], [0, float("nan")], {"start": 1}, ["1,250", 9], ["1:75", 99]]
)
def test_an_unusable_annotation_is_reported_without_raising(truth):
    with pytest.warns(UserWarning, match="unusable"):
        assert compute_score(TASK, "<answer>0 to 1</answer>", truth, {}) == {"score": 0, "annotation_ok": 0}
    with pytest.warns(UserWarning, match="no oracle"):
        assert oracle_text(TASK, truth, {}) == ""


def test_real_annotations_score_one(shared_file):
    rows = [json.loads(line) for line in shared_file("data/qvhighlights.jsonl").read_text().splitlines()]
    windows = [row["relevant_windows"] for row in rows]
    assert {score(oracle_text(TASK, truth, {}), truth) for truth in windows} == {1}
