"""Nothing that is meant for testing or validation reaches training."""

from pathlib import Path

import pytest

from tests.data.test_records import records
from tests.data.test_stated_fields import MATH, TEXT


def sums(*splits):
    return records(*({"question": f"{n} + 0?", "answer": n, "split": split} for n, split in enumerate(splits)))


def test_records_of_a_split_for_testing_train_only_if_it_is_named(prepare, refused, check):
    file = sums("train", "test", "Validation", "dev", "testA", "val")
    prepared = prepare(file, *MATH)
    assert prepared.truths == ["\\boxed{0}"]
    assert [entry["kind"] for entry in prepared.left_out] == ["other_split"] * 5
    assert prepare(file, *MATH, "--split", "test").truths == ["\\boxed{1}"]
    assert len(prepare(file, *MATH, "--split", "all").rows) == 6
    assert "--split" in refused(sums("test", "test"), *MATH)


def dialogue(number):
    turns = [(f"Who is {number}?", f"name{number}"), (f"Where is {number}?", f"town{number}")]
    return {
        "messages": [
            {"role": r, "content": c} for turn in turns for r, c in zip(("user", "assistant"), turn, strict=True)
        ]
    }


@pytest.mark.parametrize("seed", range(3))
def test_no_held_out_answer_stands_in_a_training_prompt(prepare, check, seed):
    prepared = prepare(records(*map(dialogue, range(10, 30))), *TEXT, "--held-out", 10, "--seed", seed)
    trained = str([(row["prompt"], row["reward_model"]) for row in prepared.rows])
    assert len(prepared.held_out) == 10
    assert [row for row in prepared.held_out if row["reward_model"]["ground_truth"] in trained] == []
    assert check(prepared.path, "--val", "out/train.held_out.parquet")["ok"]


def test_check_finds_a_validation_question_that_an_earlier_turn_of_training_answers(prepare, check):
    history = dialogue(1)["messages"]
    train = prepare(records({"prompt": history[:3], "answer": "town1"}), *TEXT)
    validation = prepare(records({"question": "Who is 1?", "answer": "name1"}), *TEXT, out="val.parquet")
    assert list(check(train.path, "--val", validation.path)["faults"]) == ["leak"]


def test_a_stated_group_is_held_out_whole(prepare):
    rows = [{"question": f"{n} + 0?", "answer": n, "article": n // 4} for n in range(40)]
    prepared = prepare(records(*rows), *MATH, "--field", "group=article", "--held-out", 8)
    train, held = (
        {int(row["extra_info"]["question"].split()[0]) // 4 for row in part}
        for part in (prepared.rows, prepared.held_out)
    )
    assert (len(train), len(held), train & held) == (8, 2, set())
    assert Path("out/train.left_out.jsonl").read_text() == ""


def test_questions_that_differ_in_case_both_train_and_conflicting_labels_do_not(prepare):
    pairs = [("x - X?", 3), ("X - x?", -3), ("7 + 8?", 14), ("7 + 8?", 15), ("1/2?", "0.5"), ("1/2?", "1/2")]
    prepared = prepare(records(*({"question": question, "answer": answer} for question, answer in pairs)), *MATH)
    assert prepared.truths == ["\\boxed{3}", "\\boxed{-3}", "\\boxed{0.5}"]
    assert [entry["kind"] for entry in prepared.left_out] == ["conflict", "conflict", "duplicate"]
