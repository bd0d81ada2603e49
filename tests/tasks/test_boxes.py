"""Spatial grounding, tracking and spatial-temporal grounding, by the published formulas, on numbers worked by hand."""

import json

import pytest

from orarl import compute_score, oracle_text

BOX, HALF = [0, 0, 100, 100], [0, 0, 100, 50]


def score(task, answer, truth):
    text = answer if isinstance(answer, str) else json.dumps(answer)
    return compute_score(task, f"<answer>{text}</answer>", truth, close_loopholes=False)["score"]


@pytest.mark.parametrize(
    "form",
    [
        HALF,
        {"bbox_2d": HALF, "label": "cat"},
        {"bbox": HALF},
        {"box": HALF},
        {"boxes": [HALF, BOX]},
        [{"bbox_2d": HALF}, {"bbox_2d": BOX}],
        "(0,0),(100,50)",
        "0, 0, 100, 50",
    ],
    ids=str,
)
def test_a_box_has_the_same_forms_as_an_answer_and_as_an_annotation(form):
    assert score("spatial_grounding", form, BOX) == 0.5
    assert oracle_text("spatial_grounding", form) == '<answer>[{"bbox_2d": [0, 0, 100, 50]}]</answer>'


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ('hm</think>```json\n[{"bbox_2d": [50, 50, 150, 150], "label": ""}]\n```', 1 / 7),
        ('```json\n[{"bbox_2d": [0, 0, 100, 100]}, {"bbox_2d": [0, 0, 1, 1]}]\n```', 0),
        ("```json\n[0, 0, 100, 100]\n```", 0),
        ("<answer>[100, 100, 0, 0]</answer>", 0),
        ("<answer>[100, 0, 0, 100]</answer>", 0),
        ("<answer>[0, 200, 100, 300]</answer>", 0),
        ('<answer>["0", "0", "100", "100"]</answer>', 0),
        ("<answer>{'bbox': [0, 0, 100, 100]}</answer>", 0),
    ],
)
def test_a_fence_needs_one_object_and_an_inverted_box_has_no_area(response, expected):
    assert compute_score("spatial_grounding", response, BOX)["score"] == pytest.approx(expected)


def test_an_annotation_s_corners_are_put_in_order():
    assert score("spatial_grounding", BOX, [100, 0, 0, 100]) == 1


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ({"1": BOX, "2": HALF}, 0.75),
        ({"2": BOX, "9": BOX}, 0.5),
        ({}, 0),
        ({"1": BOX, "1.5": BOX}, 0),
        ({"1": BOX, "01": BOX}, 0),
        ({"1": BOX, "9": [1, 2, 3]}, 0),
        ([BOX, BOX], 0),
    ],
)
def test_tracking_averages_over_the_annotated_seconds(boxes, expected):
    assert score("tracking", {"boxes": boxes}, {"boxes": {"1": BOX, "2": BOX}}) == expected


def test_an_empty_box_does_not_lower_the_oracle_and_parquet_s_nulls_are_no_seconds():
    truth = {"boxes": {"10": [0, 0, 0, 0], "2": [10.0, 0, 20, 5.5], "3": None}}
    oracle = oracle_text("tracking", truth)
    assert oracle == '<answer>{"boxes": {"2": [10, 0, 20, 5.5], "10": [0, 0, 0, 0]}}</answer>'
    assert compute_score("tracking", oracle, truth)["score"] == 1


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"time": [1.6, 2.6], "boxes": {"2": BOX, "3": HALF}}, 0.2 * 0.5 + 0.8 * 0.75),
        ({"time": [9, 10], "boxes": {"2": BOX, "3": BOX}}, 0.8),
        ({"time": [3.6, 1.6], "boxes": {"2": BOX}}, 0),
        ({"time": [1.6, 3.6], "boxes": [BOX, BOX]}, 0),
        ({"boxes": {"2": BOX}}, 0),
    ],
)
def test_a_tube_weighs_its_span_and_its_boxes(answer, expected):
    truth = {"time": [3.6, 1.6], "boxes": [BOX, BOX]}
    assert score("spatial_temporal_grounding", answer, truth) == pytest.approx(expected)
