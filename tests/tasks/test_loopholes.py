"""The reward's argument `close_loopholes`, on numbers worked by hand."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orarl import compute_score, oracle_text
from orarl.rewards import easyr1_reward
from tests.tasks.test_properties import ANNOTATIONS

BOX = [0, 0, 100, 100]
TUBE = {"time": [10, 12], "boxes": dict.fromkeys(("10", "11", "12"), BOX)}
LEFT_HALF = {"size": [100, 100], "counts": [0, 5000, 5000]}
MASKS = {"segmentation_output": {"masks": {"0": LEFT_HALF}}, "video_second": 10}
SEGMENT = {
    "time": 2,
    "boxes": [0, 0, 500, 1000],
    "positive_points": [[100, 100], [200, 500], [300, 900]],
    "negative_points": [[700, 100], [800, 500], [900, 900]],
}


def both_scores(task, answer, truth, extra=None):
    response = f"<answer>{json.dumps(answer)}</answer>"
    return [compute_score(task, response, truth, extra, **given)["score"] for given in ({"close_loopholes": False}, {})]


@pytest.mark.parametrize(("span", "scores"), [([50, 51], [0.8, 0]), ([10, 14], [0.9, 0.5]), ([10, 12], [1, 1])])
def test_boxes_at_every_second_earn_only_as_much_as_the_span(span, scores):
    answer = {"time": span, "boxes": dict.fromkeys(map(str, range(100)), BOX)}
    assert both_scores("spatial_temporal_grounding", answer, TUBE) == pytest.approx(scores)


@pytest.mark.parametrize(
    ("change", "scores"),
    [
        ({}, [1, 1]),
        ({"positive_points": [[100, 100], [100, 100], [101, 100]]}, [1, 0.6 + 0.4 / 3]),
        ({"negative_points": [[-50, 0], [5000, 0], [0, 1200]]}, [1, 0.85]),
        ({"boxes": [0, 0, 10, 10]}, [0.2, 0.0002]),
        ({"time": -5}, [1, 0]),
        ({"time": 11}, [1, 0]),
        ({"boxes": [0, 0, 1000, 1000]}, [0.825, 0.5]),
    ],
)
def test_points_and_times_that_say_nothing_earn_nothing(change, scores):
    assert both_scores("segmentation", SEGMENT | change, SEGMENT, MASKS) == pytest.approx(scores)


@pytest.mark.parametrize("task", ["segmentation", "spatial_temporal_grounding", "temporal_grounding"])
@given(data=st.data())
def test_an_oracle_keeps_its_full_score(task, data):
    truth = data.draw(ANNOTATIONS[task])
    assert compute_score(task, oracle_text(task, truth), truth)["score"] == 1


def test_easyr1_s_function_takes_the_argument_too():
    entry = {"response": f"<answer>{json.dumps(TUBE | {'time': [50, 51]})}</answer>", "ground_truth": TUBE}
    assert easyr1_reward.compute_score([entry], "stvg")[0]["overall"] == 0
    assert easyr1_reward.compute_score([entry], "stvg", close_loopholes=False)[0]["overall"] == pytest.approx(0.8)
