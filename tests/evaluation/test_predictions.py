"""`orarl eval --predictions`, against metrics worked out by hand."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest

from orarl import oracle_text
from orarl.cli.main import main
from orarl.tasks.registry import BUILT_IN
from orarl.toolkit.evaluate.measures import estimate_mean
from tests.annotated import POINTS, RECORDS, write_records

BOX, HALF, FAR = [0, 0, 100, 100], [0, 0, 50, 100], [500, 500, 600, 600]


def predictions(task, *pairs, **extra_info):
    """An answer of None violates the format."""
    texts = (
        "I think so." if a is None else f"<answer>{a if isinstance(a, str) else json.dumps(a)}</answer>"
        for a, _ in pairs
    )
    return [
        {"data_source": task, "response": text, "ground_truth": truth, "extra_info": extra_info}
        for text, (_, truth) in zip(texts, pairs, strict=True)
    ]


def means(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(("_low", "_high"))}


CASES = {
    "temporal_grounding": (
        [("0 to 10", [0, 10]), ("0.1 to 0.4", [0, 1]), ("20 to 25", [[0, 1], [20, 30]]), (None, [0, 1])],
        {"mIoU": 0.45, "R1@0.3": 0.75, "R1@0.5": 0.5, "R1@0.7": 0.25, "format_violations": 0.25, "reward": 0.45},
    ),
    "spatial_grounding": (
        [(BOX, BOX), (HALF, BOX), (FAR, BOX), ([1, 2], BOX)],
        {"Acc@0.5": 0.5, "mIoU": 0.375, "format_violations": 0.25, "reward": 0.375},
    ),
    "tracking": (
        [({"boxes": {1: BOX, 2: HALF, 9: BOX}}, {"boxes": dict.fromkeys("123", BOX)}), (None, {"boxes": {"1": BOX}})],
        {"AO": 0.25, "SR@0.5": 1 / 6, "SR@0.75": 1 / 6, "format_violations": 0.5, "reward": 0.25},
    ),
    "spatial_temporal_grounding": (
        [({"time": [1, 2], "boxes": {1: HALF}}, {"time": [1, 2], "boxes": {"1": BOX}})],
        {"tIoU": 1, "sIoU": 0.5, "mIoU": 0.75, "format_violations": 0, "reward": 0.6},
    ),
    "segmentation": (
        [({"boxes": HALF, **POINTS}, {"boxes": BOX, **POINTS}), ({"boxes": BOX}, {"boxes": BOX, **POINTS})],
        {"box_mIoU": 0.25, "box_Acc@0.5": 0.5, "format_violations": 0.5, "reward": 0.375},
    ),
    "video_qa": (
        [("b", "B"), ("A", "B"), ("B.", "B"), ("", "B")],
        {"accuracy": 0.25, "format_violations": 0.5, "reward": 0.25},
    ),
    "spatial_intelligence": (
        [("A", "A"), ("11.5", "10"), ("10 m", "10")],
        {"accuracy": 1, "MRA": 0.4, "format_violations": 1 / 3, "reward": 0.6},
    ),
    "math": (
        [("1/2", "0.5"), ("3", "4"), (None, "4")],
        {"accuracy": 1 / 3, "format_violations": 1 / 3, "reward": 1 / 3},
    ),
    "multiple_choice": ([("j", "J"), ("A", "J")], {"accuracy": 0.5, "format_violations": 0, "reward": 0.5}),
    "label": ([("Top up.", "top_up"), ("top", "top_up")], {"accuracy": 0.5, "format_violations": 0, "reward": 0.5}),
    **{
        task: (
            [("The tower", "tower"), ("old red tower", "tower")],
            {"exact_match": 0.5, "F1": 0.75, "format_violations": 0, "reward": reward},
        )
        for task, reward in (("exact_match", 0.5), ("token_f1", 0.75))
    },
}


def test_each_family_has_its_field_s_metrics_and_says_what_it_lacks(evaluate, capsys):
    file = write_records(
        Path("p.jsonl"), [row for task, (pairs, _) in CASES.items() for row in predictions(task, *pairs)]
    )
    results = evaluate("--predictions", file)
    assert results.keys() == BUILT_IN.keys()
    for task, (_, expected) in CASES.items():
        assert means(results[task]) == pytest.approx(expected)
        assert all(
            0 <= results[task][f"{n}_low"] <= results[task][n] <= results[task][f"{n}_high"] <= 1 for n in expected
        )
    assert "cIoU and J&F need SAM2" in evaluate.notes
    assert main(["eval", "--predictions", str(file)]) == 0
    assert ["temporal_grounding", "R1@0.5", "0.500"] in [
        line.split()[:3] for line in capsys.readouterr().out.splitlines()
    ]


def test_every_oracle_is_perfect_under_any_name_of_its_task(evaluate):
    rows = [{"data_source": "", "ground_truth": record["answer"], "extra_info": record} for record in RECORDS]
    rows = [row | {"response": oracle_text("", row["ground_truth"], row["extra_info"])} for row in rows]
    for metrics in evaluate("--predictions", write_records(Path("p.jsonl"), rows)).values():
        means = {name: value for name, value in metrics.items() if not name.endswith(("_low", "_high"))}
        assert means == {name: float(name != "format_violations") for name in means}


def test_tables_give_the_same_and_an_empty_response_is_a_violation(evaluate):
    rows = predictions("object_counting", ("3", "about 3"), ("9", "3"), fps=2)
    rows.append(rows[0] | {"response": ""})
    expected = evaluate("--predictions", write_records(Path("p.jsonl"), rows))
    assert expected["spatial_intelligence"]["format_violations"] == pytest.approx(1 / 3)
    pandas.DataFrame(rows).to_parquet("p.parquet")
    pandas.DataFrame(rows).rename(columns=str.title).to_csv("p.csv", sep=";", encoding="utf-16", index=False)
    assert evaluate("--predictions", "p.parquet") == evaluate("--predictions", "p.csv") == expected


def test_an_unusable_annotation_scores_0_and_is_named(evaluate):
    file = write_records(Path("p.jsonl"), predictions("temporal", ("1 to 2", [1, 2]), ("1 to 2", "soon")))
    metrics = evaluate("--predictions", file)["temporal_grounding"]
    assert (metrics["mIoU"], metrics["unusable_annotations"], metrics["format_violations"]) == (0.5, 0.5, 0)
    assert "p.jsonl, line 2: 'soon' is not a span" in evaluate.notes


def test_a_user_s_function_gives_the_reward_and_may_print(evaluate):
    Path("mine.py").write_text(
        "def compute_score(solution_str, **_):\n    print('hi')\n    return len(solution_str) / 100"
    )
    file = write_records(Path("p.jsonl"), predictions("mine", ("abc", 1)))
    assert means(evaluate("--predictions", file, "--reward", "mine.py")["mine"]) == {"reward": 0.2}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"data_source": "mc", "response": "A"', "line 2: this is not valid JSON"),
        ('{"data_source": "mc", "output": "A", "ground_truth": "A"}', "line 2: it has no `response`"),
        ('{"data_source": "mc", "response": ["A"], "ground_truth": "A"}', "line 2: its `response` is not text"),
        (
            '{"data_source": "trackin", "response": "", "ground_truth": 1}',
            "line 2: no task is named 'trackin'. Did you",
        ),
        ('{"orarl_format": 2}', "Upgrade it"),
    ],
)
def test_a_row_that_cannot_be_scored_stops_it(refused, line, message):
    Path("p.jsonl").write_text(f"{json.dumps(predictions('mc', ('A', 'A'))[0])}\n{line}")
    assert message in refused("eval", "--predictions", "p.jsonl")


@pytest.mark.parametrize("values", [np.arange(1000) % 2, np.linspace(0, 1, 1000)], ids=["share", "graded"])
def test_the_interval_is_that_of_the_mean_in_any_order(values):
    estimate = estimate_mean(values.tolist())
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * values.std() / 1000**0.5, rel=0.08)
    assert estimate == estimate_mean(values[::-1].tolist())


def test_a_single_value_is_its_own_interval():
    assert estimate_mean([0.25]) == (0.25, 0.25, 0.25, 1)


def test_none_right_of_eight_leaves_room_above_zero():
    assert estimate_mean([0] * 8) == pytest.approx((0, 0, 1 - 0.025 ** (1 / 8), 8))
