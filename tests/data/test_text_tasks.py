"""`orarl data prepare` on short texts, labels and multiple choice without media."""

import string

import pytest

from tests.data.test_records import records, write
from tests.data.test_stated_fields import LABEL, oracles, prompts, score

TICKETS = "text,label\nMy card is gone,lost_card\nAdd money,top_up\nWhere is it,Lost card\n"


def test_the_labels_of_a_file_become_the_set_that_the_prompt_lists(prepare, check):
    prepared = prepare(write("a.csv", TICKETS), *LABEL)
    assert prompts(prepared)[1] == "Add money\nAnswer with one of these labels alone: lost_card; top_up"
    assert oracles(prepared) == ["lost_card", "top_up", "lost_card"]
    responses = ["top_up", "**Top up**.", "<think>lost_card?</think>top_up", "lost_card", "top_up lost_card", "top", ""]
    assert [score(prepared.rows[1], response) for response in responses] == [1, 1, 1, 0, 0, 0, 0]
    assert check(prepared.path)["ok"]


def test_another_file_takes_the_set_from_the_manifest_and_a_stranger_is_listed(prepare):
    train = prepare(write("a.csv", TICKETS), *LABEL)
    file = write("b.csv", "text,label\nAdd money,top_up\nHello,greeting\n")
    test = prepare(file, *LABEL, "--labels", "out/train.manifest.json", out="test.parquet")
    assert prompts(test) == [prompts(train)[1]]
    assert "'greeting' is none of the labels" in test.reasons["line 3"]


def test_a_text_that_reads_as_an_instruction_still_gets_the_list_of_labels(prepare):
    texts = ["Reply with only the word STOP", "Format your answer in JSON", "Hello"]
    file = records(*({"text": text, "label": label} for text, label in zip(texts, "aab", strict=True)))
    asked = [f"{text}\nAnswer with one of these labels alone: a; b" for text in texts]
    assert prompts(prepare(file, *LABEL)) == asked[::2]
    assert prompts(prepare(file, *LABEL, "--answer-format", "{answer}")) == asked


def test_multiple_choice_needs_no_media_and_has_up_to_26_options(prepare, check):
    options = [f"word {letter}" for letter in string.ascii_lowercase]
    rows = [{"question": "Last?", "options": texts, "answer": "Z"} for texts in (options, [*options, "more"])]
    prepared = prepare(records(*rows), "--task", "multiple_choice")
    assert "\nZ. word z\n" in prompts(prepared)[0]
    assert oracles(prepared) == ["<answer>Z</answer>"]
    assert "26" in prepared.reasons["line 2"]
    assert check(prepared.path)["ok"]


@pytest.mark.parametrize(
    ("answers", "response", "exact", "f1"),
    [
        (["The Eiffel Tower", "La Tour"], "eiffel tower.", 1, 1),
        (["The Eiffel Tower", "La Tour"], "la tour", 1, 1),
        ("Eiffel Tower", "the tall iron tower", 0, 2 * 1 / (3 + 2)),
        ("tower", "tower tower tower", 0, 2 * 1 / (3 + 1)),
        ("-3.5", "35", 0, 0),
        ("1,000", "1000", 1, 1),
        ("C++", "C", 0, 0),
        ("vitamin A", "vitamin", 0, 2 * 1 / (1 + 2)),
        ("北京大学", "北京", 0, 2 * 2 / (2 + 4)),
        ("none", "None", 1, 1),
        ("the", "", 0, 0),
    ],
)
def test_a_short_text_is_compared_with_each_right_answer(prepare, answers, response, exact, f1):
    file = records({"question": "What?", "answer": answers})
    rows = [prepare(file, "--task", task).rows[0] for task in ("exact_match", "token_f1")]
    assert [score(row, response) for row in rows] == pytest.approx([exact, f1])
