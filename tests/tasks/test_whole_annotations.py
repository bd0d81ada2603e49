"""A task reads all of an annotation, or refuses it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orarl import compute_score, oracle_text
from orarl.tasks.registry import BUILT_IN
from tests.tasks.test_properties import ANNOTATIONS, FREE_TEXT

NUMBER = st.integers(1, 999).map(str)
JOINT = st.sampled_from([" ", ", ", "; ", "-", " - ", "/", " or ", " and ", " to ", "\n", " # ", " ft ", " x "])
QUANTITY = st.integers(1, 10**6).map(str) | st.decimals("0.01", 1000, places=2).map(str)
LETTER = st.builds(str.format, st.sampled_from(["{}", "({})", "{}.", "{}) a cup"]), st.sampled_from("ABCD"))
OTHER_LETTER = st.builds(str.format, st.sampled_from(["{}", "({})", "{}.", "{}. a fork"]), st.sampled_from("EFGH"))
SPELT = {
    "temporal_grounding": st.builds(
        str.format,
        st.sampled_from(["{} to {}", "{}-{}", "{}, {}", "[{} {}]", "[0:{:02}, 1:{:02}]"]),
        *[st.integers(0, 59)] * 2,
    ),
    "spatial_grounding": st.builds(
        str.format,
        st.sampled_from(["({},{}),({},{})", "{} {} {} {}", "<|box_start|>({},{}),({},{})<|box_end|>"]),
        *[NUMBER] * 4,
    ),
    "spatial_intelligence": st.builds(str.format, st.sampled_from(["{}", "about {}", "{} m"]), QUANTITY),
    "math": st.builds(str.format, st.sampled_from(["{}", r"\frac{{{}}}{{7}}", r"{} \text{{ cm}}", "x = {}"]), QUANTITY),
}


def read(task, truth):
    try:
        return BUILT_IN[task].parse(truth, {})
    except ValueError:
        return None


@pytest.mark.parametrize("task", [task for task in BUILT_IN if task not in ("video_qa", "multiple_choice", *FREE_TEXT)])
@given(data=st.data())
def test_a_tail_changes_the_value_or_is_refused(task, data):
    valid = ANNOTATIONS[task].map(json.dumps) if task != "spatial_intelligence" else st.nothing()
    valid |= SPELT.get(task, st.nothing())
    text, other = data.draw(valid), data.draw(valid)
    tail = data.draw(JOINT) + data.draw(st.integers(1001, 9999).map(str) | st.just(other))
    assert read(task, text) is not None
    assert read(task, text + tail) != read(task, text) or tail == "/1"


@given(LETTER, st.sampled_from([", ", "; ", " and ", " or ", "/", "\n", " & "]), OTHER_LETTER)
def test_a_second_letter_is_refused(first, joint, second):
    assert read("video_qa", first) is not None
    assert read("video_qa", first + joint + second) is None


@given(SPELT["math"], JOINT, st.integers(10**6 + 1, 10**7))
def test_a_tail_on_a_maths_answer_or_its_annotation_loses_the_reward(answer, joint, number):
    longer = f"{answer}{joint}{number}"
    assert compute_score("math", rf"\boxed{{{longer}}}", answer)["score"] == 0
    assert read("math", longer) is None or compute_score("math", rf"\boxed{{{answer}}}", longer)["score"] == 0


@pytest.mark.parametrize(
    ("truth", "oracle"),
    [
        *[(text, "1200") for text in ("1 200", "1'200", "1\u00a0200", "1\u202f200 cm", "1.2e3", "1.2 thousand")],
        *[
            (text, "2.5")
            for text in ("2 1/2", "5/2", "\uff12.\uff15", "2\u00bd", "2.5m", "about 2.5 metres", "~2.5 m\u00b2", "2.5%")
        ],
        *[(text, "") for text in ("3-4", "1/3", "5 ft 6 in", "4-Mar", "2024-03-04", "3 or 4", "5k", "3 to 4 m")],
    ],
)
@pytest.mark.filterwarnings("ignore:.*unusable")
def test_a_quantity_is_its_whole_text(truth, oracle):
    assert oracle_text("object_counting", truth) == (oracle and f"<answer>{oracle}</answer>")


@pytest.mark.parametrize(
    ("truth", "spans"),
    [
        ("[00:42, 01:05]", [(42, 65)]),
        ("(2:10.5, 0:02:31)", [(130.5, 151)]),
        ("[0:42 - 1:05]", [(42, 65)]),
        ("[3s, 7.5s]", [(3, 7.5)]),
        ("3, 7.5", [(3, 7.5)]),
        ("3,5;7,25", [(3.5, 7.25)]),
        ("[3.  7.5]", [(3, 7.5)]),
        ("[[ 3.   7.5]\n [ 9.  12. ]]", [(3, 7.5), (9, 12)]),
        ("[array([3. , 7.5]), array([9, 12], dtype=int32)]", [(3, 7.5), (9, 12)]),
        ("[np.float64(3.0), np.float64(7.5)]", [(3, 7.5)]),
        ("3-7.5; 9-12", [(3, 7.5), (9, 12)]),
        (["3-7.5", "9 to 12"], [(3, 7.5), (9, 12)]),
        ([{"start": 3, "end": 7.5}, {"start": 9, "end": 12}], [(3, 7.5), (9, 12)]),
        *[(text, None) for text in ("4,125", "[3, 7] # or 9", "[1_2, x]", '{"start": 1, "end": 2, "end": 9}', "3-4-5")],
    ],
    ids=str,
)
def test_spans_are_read_as_people_and_programs_write_them(truth, spans):
    assert read("temporal_grounding", truth) == spans


@pytest.mark.parametrize(
    "truth",
    [
        [[1, 2, 3, 4], [5, 6, 7, 8]],
        {"boxes": [[1, 2, 3, 4], [5, 6, 7, 8]]},
        [{"bbox_2d": [1, 2, 3, 4]}, {"x1": 5, "y1": 6, "x2": 7, "y2": 8}],
        "(1,2),(3,4) (5,6),(7,8)",
        "<ref>two cups</ref><box>(1,2),(3,4)</box><box>(5,6),(7,8)</box>",
        "<|object_ref_start|>2 cups<|object_ref_end|><|box_start|>(1,2),(3,4),(5,6),(7,8)<|box_end|>",
    ],
    ids=str,
)
def test_any_of_several_boxes_scores_and_the_first_is_the_oracle(truth):
    assert oracle_text("spatial_grounding", truth) == '<answer>[{"bbox_2d": [1, 2, 3, 4]}]</answer>'
    assert compute_score("spatial_grounding", "<answer>[5, 6, 7, 8]</answer>", truth)["score"] == 1


@pytest.mark.parametrize(
    ("task", "truth"),
    [
        ("spatial_grounding", [[10, 10], [90, 10], [90, 90], [10, 90]]),
        ("spatial_grounding", {"bbox": [10, 20, 30, 40], "format": "xywh"}),
        ("temporal_grounding", {"start": 3000, "end": 7000, "unit": "ms"}),
        ("temporal_grounding", "[" + "1" * 500_000 + "x]"),
        *[("video_qa", text) for text in ("B. all red, D. blue", "(A)\u3001(C)", "(A)-(C)", "(a) and (C)")],
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_only_looks_like_an_annotation_is_refused(task, truth):
    assert read(task, truth) is None


@pytest.mark.parametrize("text", ["A and B", "Both A and C", "1/C", "John F. Kennedy", "MacArthur and E. O. Wilson"])
def test_an_option_s_own_text_may_hold_letters(text):
    assert read("video_qa", f"D. {text}") == "D"
