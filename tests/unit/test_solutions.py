"""A worked solution in the column `oracle.key`."""

import pytest

from orarl import compute_score
from orarl.oracles.oracle import Fault
from tests.stepping import Driver
from tests.verl_data import row

KEY = {"key": "extra_info.worked"}


def wants_own_format(solution_str, ground_truth, **_):
    return float(solution_str.endswith(f"[[{ground_truth}]]"))


@pytest.mark.parametrize(
    ("source", "truth", "solution", "after_prompt", "expected"),
    [
        ("video_qa", "B", "It has legs.", "", "<think>It has legs.</think><answer>B</answer>"),
        ("video_qa", "B", "It has legs.", "<think>", "It has legs.\n</think>\n\n<answer>B</answer>"),
        ("video_qa", "B", "<think>Legs.</think><answer>B</answer>", "", "<think>Legs.</think><answer>B</answer>"),
        ("math", "4", r"2 + 2 = \boxed{4}", "", r"2 + 2 = \boxed{4}"),
        ("math", "4", "Add two and two.", "", "Add two and two.\n\\boxed{4}"),
    ],
)
def test_it_becomes_a_response_that_our_tasks_score_in_full(source, truth, solution, after_prompt, expected):
    driver = Driver({"oracle": KEY}, after_prompt, compute_score)
    assert driver.build(row(source, "?", truth, worked=solution)).oracle.source.text == expected
    assert compute_score(source, expected, truth)["score"] == 1


def test_a_template_gives_the_final_answer():
    driver = Driver({"oracle": KEY | {"template": "[[{answer}]]"}}, reward=wants_own_format)
    texts = [driver.build(row("mine", "?", "4", worked=text)).oracle.source.text for text in ("2+2", "2+2 is [[4]]")]
    assert texts == ["2+2\n[[4]]", "2+2 is [[4]]"]


@pytest.mark.parametrize("source", ["mine", "openai/gsm8k"])
def test_a_whole_response_in_the_user_s_own_format_stays_as_it_is(source):
    driver = Driver({"oracle": KEY}, reward=wants_own_format)
    assert driver.build(row(source, "?", "4", worked="2+2 is [[4]]")).oracle.source.text == "2+2 is [[4]]"


def test_a_sample_without_a_solution_is_withheld_on_maths_data_and_named_on_other_data(caplog):
    driver = Driver({"oracle": KEY})
    assert driver.build(row("math_dapo", "?", "4", worked=None)).oracle.fault is Fault.BARE
    for index in (7, 8):
        assert driver.build(row("mine", "?", "4", worked="", index=index)).oracle.source.text == "4"
    assert caplog.text.count("has nothing in the column extra_info.worked, so its oracle is the bare answer") == 1
    assert "index 7" in caplog.text


def test_where_both_texts_score_only_one_that_leaves_its_think_block_open_is_completed():
    driver = Driver({"oracle": KEY}, "<think>", lambda solution_str, **_: float("4" in solution_str))
    solutions = "2+2 is 4, I think", "2+2</think><answer>4</answer>"
    texts = [driver.build(row("mine", "?", "4", worked=text)).oracle.source.text for text in solutions]
    assert texts == ["2+2 is 4, I think\n</think>\n\n4", solutions[1]]


def test_a_template_that_closes_the_think_block_does_not_close_it_twice():
    driver = Driver({"oracle": KEY | {"template": "</think>\n\n{answer}"}}, "<think>")
    assert driver.build(row("mine", "?", "4", worked="2+2")).oracle.source.text == "2+2\n</think>\n\n4"
