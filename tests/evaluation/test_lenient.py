"""`orarl eval --lenient`, and predictions as spreadsheets save them."""

import json

import pytest

from orarl import compute_score
from orarl.cli.main import main
from orarl.tasks.registry import BUILT_IN
from orarl.toolkit.evaluate.lenient import respell

BOX = [50, 60, 400, 700]
TRUTHS = {
    "video_qa": "B",
    "temporal_grounding": [70, 95],
    "spatial_grounding": BOX,
    "spatial_intelligence": 2.5,
    "tracking": {"boxes": {"1": BOX}},
    "math": "42",
}
RIGHT = {
    "video_qa": [
        *("B", "B.", "(B)", "**B**", "B. a ladder", "<answer>B. a ladder</answer>", "Sure. <answer>B</answer> Bye."),
        *("<answer>B", "A cup is there, so the answer is (B).", "Answer: B\nA is wrong.", r"\boxed{\text{B}}"),
        "<think>A?</think>Option B",
        "Option B is correct.",
        "B is the correct answer.",
        "The answer is B, a ladder.",
        *("The final answer is $B$", "\u7b54\u6848\u662fB\u3002", "#### 1. Look\nI see it.\nB"),
    ],
    "temporal_grounding": [
        "70s to 95s",
        "01:10 - 01:35",
        "<answer>70 - 95 seconds</answer>",
        "[70, 95]",
        "\u572870-95\u79d2",
        '{"start": 70, "end": 95}',
        *("It starts at 70.0 s and ends at 95.0 s.", "Of the 2 people, one jumps from 1:10 to 1:35."),
    ],
    "spatial_grounding": [
        f'<answer>```json\n[{{"bbox_2d": {BOX}, "label": "1 cup"}}]\n```</answer>',
        *(f'```json\n{{"bbox_2d": {BOX}}}\n```', f"It is at {BOX}.", "<|box_start|>(50,60),(400,700)<|box_end|>"),
    ],
    "spatial_intelligence": ["2.5", "<answer>2.5 m</answer>", "It is about 2.5 m^2.", "Of 3 desks, the answer is 2.5."],
    "tracking": [f"Here:\n```json\n{{'boxes': {{1: {BOX}}}, 'label': 'cup'}}\n```"],
    "math": [
        "42",
        "6 times 7 is 42.",
        "Add up.\nThe answer is $42$. I hope so.",
        "**Answer:** 42",
        "So she has 42 apples.",
        "Thus, x = 42.",
        "The total is **42** dollars.",
        "#### 1. Add\nThe answer is:\n\\[\n42\n\\]",
    ],
}
WRONG = {
    "video_qa": [
        *("B or C", "B, C", "(B) and (C)", "B. x\nC. y", "Both are good", "<think>B", "The answer is B or C."),
        "<answer>B</answer><answer>C</answer>",
        "C. not B",
        "B. x\n\nC. y",
        "(B) is wrong. C is right.",
        "B. x or maybe C",
    ],
    "temporal_grounding": ["70 to 95, or 0 to 5", "95 to 70", "70 to 95 or 100", "70 to 95 minutes", "<think>70 to 95"],
    "spatial_grounding": [f"{BOX} or [0, 0, 9, 9]", "[50, 60, 400]"],
    "spatial_intelligence": ["2.5 or 9", "2.5 thousand", "\u22122.5", "2.5e3", "2.5k"],
    "tracking": ["{", '{"boxes": null}', "{1, 2}"],
    "math": ["42 or 43", "It is not 42.", "The answer is 42. Or 43.", "It is 41 or it is 42", r"42? No, \boxed{41}"],
}


def cases(responses):
    return [(task, response) for task in responses for response in responses[task]]


def scores(task, response):
    respelt = respell(BUILT_IN[task], response, BUILT_IN[task].parse(TRUTHS[task], {}))
    return [compute_score(task, text, TRUTHS[task])["score"] for text in (response, respelt)]


@pytest.mark.parametrize(("task", "response"), cases(RIGHT))
def test_a_right_answer_in_another_form_scores_only_leniently(task, response):
    assert scores(task, response) == [0, 1]


@pytest.mark.parametrize(("task", "response"), cases(WRONG))
def test_two_answers_or_an_unfinished_thought_score_nothing(task, response):
    assert scores(task, response) == [0, 0]


def evaluate(capsys, path, *flags):
    status, printed = main(["eval", "--predictions", str(path), *flags]), capsys.readouterr()
    return printed.out if status == 0 else printed.err


def test_both_scores_are_printed(tmp_path, capsys):
    path = tmp_path / "a.csv"
    path.write_text(
        "data_source,ground_truth,response\n" + "".join(f"mc,B,{r}\n" for r in ("<answer>B</answer>", *"BBC"))
    )
    metrics = json.loads(evaluate(capsys, path, "--lenient", "--json"))["video_qa"]
    assert (metrics["accuracy"], metrics["lenient_accuracy"], metrics["lenient_format_violations"]) == (0.25, 0.75, 0)
    header, accuracy, *_ = (line.split() for line in evaluate(capsys, path, "--lenient").splitlines())
    assert (header[6], accuracy[2], accuracy[7]) == ("lenient", "0.250", "0.750")
    assert "lenient" not in evaluate(capsys, path)


def test_the_reported_lenient_rewards_are_right(shared_file, capsys, tmp_path):
    for case in map(json.loads, shared_file("inputs/rewards.jsonl").read_text().splitlines()):
        if case.get("lenient_only"):
            (tmp_path / "a.jsonl").write_text(json.dumps(case))
            [metrics] = json.loads(evaluate(capsys, tmp_path / "a.jsonl", "--lenient", "--json")).values()
            assert (metrics["reward"], metrics["lenient_reward"]) == (0, case["score"]), case


def test_a_table_s_decimal_commas_and_limits_hold_for_predictions(tmp_path, capsys):
    path = tmp_path / "a.csv"
    path.write_text("data_source;ground_truth;response\nmath;2,5;#### 2.5\nmath;1,125;#### 1.125\n")
    assert json.loads(evaluate(capsys, path, "--json"))["math"]["accuracy"] == 1
    path.write_text('data_source,ground_truth,response\nmath,"2,5",#### 2.5\n')
    assert "line 2: 2,5 may be one number or a list" in evaluate(capsys, path)
    path.write_text(f"data_source,ground_truth,response,extra_info\nmath,2,2,{'[' * 900}{']' * 900}\n")
    assert "line 2: a value may be nested at most 100 deep" in evaluate(capsys, path)
