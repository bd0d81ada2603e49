import json
import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco

from orarl import compute_score, oracle_text
from orarl.tasks.masks import read_masks

INSIDE, OUTSIDE = [[300, 300], [400, 400], [500, 500]], [[10, 10], [900, 900], [900, 10]]
TRUTH = {"boxes": [200, 200, 600, 600], "positive_points": INSIDE, "negative_points": OUTSIDE}


def rle(rows=slice(20, 60), columns=slice(40, 120)):
    """In 100 by 200 pixels. By default, the box of TRUTH."""
    pixels = np.zeros((100, 200), np.uint8, order="F")
    pixels[rows, columns] = 1
    return {"size": [100, 200], "counts": coco.encode(pixels)["counts"].decode()}


def score(changes, truth=TRUTH, **extra):
    """By the published formula. test_loopholes.py compares the default with it."""
    response = f"<answer>{json.dumps(truth | changes)}</answer>"
    return compute_score("segmentation", response, truth, extra, close_loopholes=False)["score"]


def test_without_a_mask_points_are_paired_and_corners_sorted():
    shifted = [[x + 30, y + 40] for x, y in reversed(INSIDE)]
    changes = {"boxes": [600, 400, 200, 200], "positive_points": shifted}
    assert score(changes) == pytest.approx(0.5 * 0.5 + 0.25 * math.exp(-0.5) + 0.25)
    in_video = 0.35 * 0.5 + 0.1 * math.exp(-1.5) + 0.4 * math.exp(-0.5) + 0.15
    assert score(changes | {"time": 1}, TRUTH | {"time": 4}) == pytest.approx(in_video)
    assert score({"time": 1}, TRUTH | {"time": 4}, data_type="Image") == 1


@pytest.mark.parametrize("changes", [{"positive_points": INSIDE[:2]}, {"boxes": None}, {"time": None}, {"time": [1]}])
def test_every_part_is_required(changes):
    assert score(changes, TRUTH | {"time": 4}) == 0
    with pytest.warns(UserWarning, match="unusable"):
        assert oracle_text("segmentation", TRUTH | changes, {"data_type": "video"}) == ""


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 1),
        ({"boxes": [200, 200, 600, 400]}, 0.75),
        ({"positive_points": [[185, 170], [610, 620], [180, 300]]}, 0.75 + 0.25 * 2 / 3),  # 3, 3 and 4 pixels away
        ({"negative_points": [[300, 300], [-5, 300], [1e300, 0]]}, 0.75 + 0.25 * 2 / 3),
        ({"positive_points": OUTSIDE}, 0.1),
        ({"boxes": [200, 200, 300, 300]}, 0.2),
    ],
)
def test_with_a_mask_points_count_by_where_they_lie(changes, expected):
    assert score(changes, segmentation_output=rle()) == pytest.approx(expected)


def test_a_point_at_the_far_edge_is_outside_the_image():
    whole = {"size": [100, 200], "counts": [0, 20000]}
    changes = {"boxes": [0, 0, 1000, 1000], "negative_points": [[1000, 5], [5, 1000], [-3, 5]]}
    assert score(changes, segmentation_output=whole) == 1


@pytest.mark.parametrize("key", ["segmentation_rle", "rle", "mask", "masks"])
def test_a_mask_may_be_nested_text_or_uncompressed(key):
    runs = [40 * 100 + 20, *[40, 60] * 79, 40, 40 + 80 * 100]
    assert score({}, segmentation_output=json.dumps({key: rle()})) == 1
    assert score({}, segmentation_output={key: {"size": np.array([100, 200]), "counts": np.array(runs)}}) == 1
    assert score({}, segmentation_output={key: rle(slice(0))}) == 0


@pytest.mark.parametrize(
    ("extra", "order", "right", "wrong"),
    [
        ({"fps": 10, "video_second": 1}, None, 1.2, 1.6),
        ({"videos": [{"path": "a.mp4", "fps": 10}]}, None, 0.6, 0.4),
        ({"video_second": 4, "fps": None}, None, 2.9, 3.1),
        ({"video_second": 4}, ["00010", "00000", "00020"], 0.5, 2),
        ({}, None, 14, 16),
    ],
)
def test_the_answer_s_time_picks_the_frame(extra, order, right, wrong):
    frames = {"00020": rle(slice(0)), "00000": rle(slice(0)), "00010": rle()}
    extra |= {"segmentation_output": {"segmentation_rle": frames, "frames": order}}
    assert [score({"time": time}, TRUTH | {"time": 99}, **extra) for time in (right, wrong, 1e308)] == [1, 0, 0]


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=60)), st.integers(1, 30))
def test_every_mask_that_pycocotools_writes_is_read(pixels, zoom):
    pixels = np.asfortranarray(pixels.repeat(zoom, 1), np.uint8)
    box = read_masks({"segmentation_output": coco.encode(pixels)}).at(0).tight_box()
    columns = np.flatnonzero(pixels.any(0))
    assert (box and round(box[2] * pixels.shape[1] / 1000)) == (columns[-1] + 1 if len(columns) else None)


@pytest.mark.parametrize(
    "changes", [{"counts": "5"}, {"counts": [9, -1]}, {"counts": "é"}, {"counts": "o"}, {"size": [10**6, 10**6]}]
)
def test_a_broken_mask_makes_the_annotation_unusable(changes):
    with pytest.warns(UserWarning, match="unusable.*(mask|RLE)"):
        assert score({}, segmentation_output=rle() | changes) == 0


def test_without_pycocotools_a_mask_is_an_error_and_no_score_of_0(monkeypatch):
    mask = rle()
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    assert score({}) == 1
    with pytest.raises(ImportError, match=r"pip install '.\[masks\]'"):
        score({}, segmentation_output=mask)


def test_masks_as_json_text_may_have_nulls_and_a_count_of_frames():
    truth = {"boxes": [0, 0, 1000, 1000], "positive_points": [[5, 5]] * 3, "negative_points": [[2500, 5]] * 3}
    output = '{"segmentation_rle": null, "frames": 1, "masks": [{"size": [10, 10], "counts": [0, 100]}]}'
    response = f"<answer>{json.dumps(truth)}</answer>"
    assert compute_score("segmentation", response, truth, {"segmentation_output": output})["score"] == 1
