"""What holds for every family."""

import builtins
import json
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orarl import compute_score, oracle_text
from orarl.tasks.registry import BUILT_IN

TIME = st.floats(0, 1e22) | st.integers(0, 10**7)
COORDINATE = st.floats(0, 1000) | st.integers(0, 1000)
SPAN, BOX = st.lists(TIME, min_size=2, max_size=2), st.lists(COORDINATE, min_size=4, max_size=4)
TRACK = st.dictionaries(st.integers(0, 40).map(str), BOX, min_size=1, max_size=5)
POINTS = st.lists(st.lists(COORDINATE, min_size=2, max_size=2), min_size=3, max_size=3)
LETTER = st.sampled_from("ABCDEFGHabcdefgh") | st.builds("{}. {}".format, st.sampled_from("ABCDEFGH"), st.text("ab 1"))
NUMBER = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.integers().map("{:,}".format)
WORDS = st.from_regex(r"[a-z][a-mo-z]{1,5}( [a-zé]{2,6}){0,2}", fullmatch=True)
ANNOTATIONS = {
    "temporal_grounding": SPAN
    | st.lists(SPAN, min_size=1, max_size=3)
    | st.fixed_dictionaries({"start": TIME, "end": TIME}),
    "spatial_grounding": BOX | st.fixed_dictionaries({"bbox": BOX}) | st.lists(BOX, min_size=1, max_size=2),
    "tracking": st.fixed_dictionaries({"boxes": TRACK}),
    "spatial_temporal_grounding": st.fixed_dictionaries(
        {"time": st.lists(st.floats(0, 1e6), min_size=2, max_size=2), "boxes": TRACK | st.lists(BOX, min_size=1)}
    ),
    "segmentation": st.fixed_dictionaries(
        {"boxes": BOX, "positive_points": POINTS, "negative_points": POINTS}, optional={"time": TIME}
    ),
    "video_qa": LETTER,
    "spatial_intelligence": LETTER | NUMBER,
    "math": NUMBER | st.builds("{} so\n#### {}".format, st.text("ab1 \n{}"), NUMBER) | st.fractions().map(str),
    "multiple_choice": LETTER | st.sampled_from("JZ"),
    "label": WORDS,
    "exact_match": WORDS | st.lists(WORDS, min_size=1, max_size=3),
    "token_f1": WORDS | st.lists(WORDS, min_size=1, max_size=3),
}
PLAIN_TEXT = ("label", "exact_match", "token_f1")  # These ask for no format.
FREE_TEXT = ("math", *PLAIN_TEXT)  # Any text is an annotation of these.
SEGMENT = {"boxes": [1, 2, 30, 40], "positive_points": [[5, 5]] * 3, "negative_points": [[90, 90]] * 3, "time": 2}
MASK = {"segmentation_output": {"segmentation_rle": {"0": {"size": [4, 4], "counts": [0, 16]}}}, "video_second": 3}
EXAMPLES = [
    ("temporal_grounding", [2, 6], {}),
    ("spatial_grounding", [1, 2, 30, 40], {}),
    ("tracking", {"boxes": {"1": [1, 2, 30, 40]}}, {}),
    ("spatial_temporal_grounding", {"time": [1, 2], "boxes": {"1": [1, 2, 30, 40]}}, {}),
    ("segmentation", SEGMENT, {}),
    ("segmentation", SEGMENT, {"data_type": "image"}),
    ("segmentation", SEGMENT, MASK),
    ("video_qa", "B", {}),
    ("spatial_intelligence", "B", {}),
    ("spatial_intelligence", "12.5", {}),
    ("math", "12", {}),
    ("math", "3 * 4\n#### 12", {}),
    ("multiple_choice", "J", {}),
    ("label", "lost_card", {"labels": ["lost_card", "top_up"]}),
    ("exact_match", "Paris", {}),
    ("token_f1", ["the Eiffel Tower", "La Tour Eiffel"], {}),
]
CASES = [pytest.param(*example, id=example[0]) for example in EXAMPLES]
for_each_example = pytest.mark.parametrize(("task", "truth", "extra"), CASES)
for_each_format = pytest.mark.parametrize(("task", "truth", "extra"), [c for c in CASES if c.id not in PLAIN_TEXT])
HOSTILE = [
    *("[", "{", "(", '{"boxes":', "9", "9 ", "9.", "1,", ",000", " ", "\n", "\\", '"', "-"),
    *(
        "<answer>",
        "</answer>",
        "<answer></answer>",
        "</think>",
        "```json",
        "\\boxed{",
        "}",
        "####",
        "#### a\n",
        "\\frac{",
    ),
]


@pytest.fixture
def no_subprocess(monkeypatch):
    monkeypatch.setattr("orarl.tasks.maths.symbolic._WORKERS.ask", lambda request: False)


def test_every_family_is_covered():
    assert ANNOTATIONS.keys() == {task for task, *_ in EXAMPLES} == BUILT_IN.keys()


@pytest.mark.parametrize("task", ANNOTATIONS)
@given(data=st.data())
def test_every_valid_annotation_s_oracle_scores_one_in_every_spelling(task, data):
    truth = data.draw(ANNOTATIONS[task])
    oracle, family = oracle_text(task, truth), BUILT_IN[task]
    text = truth if isinstance(truth, str) else json.dumps(truth)
    stored = family.store(family.parse(truth, {}))
    wrapped = (
        () if task in FREE_TEXT and isinstance(truth, list) else (f"<answer>{text}</answer>", f"```json\n{text}\n```")
    )
    for spelling in (truth, str(truth), stored, *wrapped):
        assert oracle_text(task, spelling) == oracle or task == "math"  # which keeps the text that it is given
        assert compute_score(task, oracle, spelling) == {"score": 1, "annotation_ok": 1}
    assert task == "math" or not re.search(r"\d\.0\b|\d[eE]", oracle)


@for_each_example
def test_a_damaged_oracle_or_any_text_scores_within_the_range(task, truth, extra, no_subprocess):
    oracle = oracle_text(task, truth, extra)
    extremes = st.sampled_from(["1e308", "-1e308", "1e-320", "1e999", "NaN", "true", "null", "[]", "{}", '"1"', "0"])
    place = st.integers(0, len(oracle))

    @given(
        st.text()
        | st.builds(lambda start, end, text: oracle[:start] + text + oracle[end:], place, place, st.text(max_size=2))
        | st.lists(extremes | st.floats().map(str), min_size=20).map(
            lambda numbers: re.sub(
                r'(?<!")\b[\d.]+', lambda match: numbers.pop() if match.start() % 3 else match[0], oracle
            )
        )
        | st.lists(st.floats(-1e308, 1e308), min_size=20).map(
            lambda numbers: re.sub(r'(?<!")\b[\d.]+', lambda _: str(numbers.pop()), oracle)
        )
    )
    def check(response):
        assert 0 <= compute_score(task, response, truth, extra)["score"] <= 1

    check()


@pytest.mark.filterwarnings("ignore:.*unusable")
@pytest.mark.parametrize("task", BUILT_IN)
def test_no_annotation_raises(task, no_subprocess):
    keys = st.sampled_from(["time", "boxes", "start", "end", "1", "bbox", "positive_points", "negative_points"])
    leaves = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4)

    @given(
        st.recursive(leaves, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner), max_leaves=12)
    )
    def check(truth):
        oracle = oracle_text(task, truth)
        assert compute_score(task, oracle, truth) == {"score": bool(oracle), "annotation_ok": bool(oracle)}

    check()
    assert task in FREE_TEXT or oracle_text(task, "[" * 900 + "]" * 900) == oracle_text(task, "[" * 10**6) == ""


@for_each_example
def test_a_megabyte_of_nesting_scores_nothing(task, truth, extra, no_subprocess):
    """Quadratic work would not end. `benchmarks/scoring.py` measures the growth."""
    for unit in HOSTILE:
        text = unit * (2**20 // len(unit))
        for response in (text, f"<answer>{text}</answer>"):
            assert compute_score(task, response, truth, extra)["score"] == 0


@for_each_format
def test_the_instruction_s_example_is_in_the_format_that_scores(task, truth, extra):
    family = BUILT_IN[task]
    example = family.instruction(family.parse(truth, extra)).rpartition("as in")[2].strip()
    assert compute_score(task, example, example, {"data_type": extra.get("data_type")})["score"] == 1
    shape = re.compile(r"[\d.]+|\b[A-Z]\b|\"\d\": \[.*\]|.*\n")
    assert shape.sub("", example) == shape.sub("", oracle_text(task, truth, extra))


@for_each_format
def test_only_one_tagged_answer_after_any_reasoning_is_well_formed(task, truth, extra):
    oracle = oracle_text(task, truth, extra)
    full = compute_score(task, oracle, truth, extra)["score"]
    assert compute_score(task, f"<think>{oracle}?</think>\n {oracle}\n", truth, extra)["score"] == full > 0
    for response in (f"So {oracle}", f"{oracle}.", oracle * 2, oracle[8:-9], oracle[:-1], f"{oracle}</think>"):
        assert task == "math" or compute_score(task, response, truth, extra)["score"] == 0


@pytest.mark.filterwarnings("ignore:.*unusable")
@for_each_example
def test_no_text_is_run(task, truth, extra, no_subprocess, monkeypatch):
    code = "[__import__('sys').__dict__.update(was_run=1), 1]"
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "eval", None)
        assert compute_score(task, f"<answer>{code}</answer>", truth, extra)["score"] == 0
        assert compute_score(task, "<answer>7</answer>", code, extra)["score"] == 0
    assert not hasattr(sys, "was_run")
