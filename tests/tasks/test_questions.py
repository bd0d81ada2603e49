"""Video QA and spatial intelligence."""

import pytest

from orarl import compute_score, oracle_text

SPATIAL = "spatial_intelligence"


def score(task, answer, truth, **extra):
    return compute_score(task, f"<answer>{answer}</answer>", truth, extra)["score"]


@pytest.mark.parametrize("task", ["video_qa", SPATIAL])
@pytest.mark.parametrize("truth", ["E", "e", "E. a chair", "(E) 3 chairs", "E: a chair", '"E"', ["E"]], ids=str)
def test_an_option_means_its_leading_letter_and_the_answer_is_the_letter_alone(task, truth):
    assert oracle_text(task, truth) == "<answer>E</answer>"
    assert [score(task, answer, truth) for answer in ("E", " e ", "A", "E.", "E. a chair", "")] == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("truth", ["A chair", "I", "e.g. this", 1, "", "AB"])
def test_anything_else_is_no_option(truth):
    with pytest.warns(UserWarning, match="neither a letter"):
        assert oracle_text("video_qa", truth) == ""


@pytest.mark.parametrize("percent", range(5, 55, 5))
@pytest.mark.parametrize("truth", ["1", "0.3", "-7", "110"])
def test_an_error_of_exactly_a_tolerance_is_within_it(percent, truth):
    for sign in (1, -1):
        edge = f"{float(truth) * (100 + sign * percent) / 100:.4f}"
        assert score(SPATIAL, edge, truth) == (55 - percent) / 50
    assert score(SPATIAL, f"{float(truth) * (100 + percent) / 100:.4f}{'0' * 40}1", truth) == (50 - percent) / 50


@pytest.mark.parametrize(
    ("truth", "oracle"),
    [
        ("1,250", "1250"),
        ("about 2.50 m", "2.5"),
        (10.0, "10"),
        (1234567, "1234567"),
        ("2,5", "2.5"),
        ("-0", "0"),
    ],
)
def test_a_quantity_is_written_as_a_plain_decimal(truth, oracle):
    assert oracle_text(SPATIAL, truth, {"question_type": "Room-Size Estimation"}) == f"<answer>{oracle}</answer>"


def test_a_quantity_is_one_plain_decimal_and_0_needs_0():
    assert [score(SPATIAL, answer, 1000) for answer in ("1000.", "1e3", "1,000", "1000 m", "nan")] == [1, 0, 0, 0, 0]
    assert [score(SPATIAL, answer, 0) for answer in ("0", "-0.0", "0.001")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("truth", "extra"),
    [
        ("3", {"problem_type": "object_rel_direction_hard"}),
        ("B", {"problem_type": "vsi", "question_type": "object_counting"}),
        ("2,5 m", {}),
    ],
)
def test_an_annotation_against_its_subtype_s_rule_is_unusable(truth, extra):
    with pytest.warns(UserWarning, match="unusable"):
        assert oracle_text(SPATIAL, truth, extra) == ""


def test_a_subtype_may_be_the_data_source():
    assert compute_score("object_counting", "<answer>3</answer>", "about 3")["score"] == 1
