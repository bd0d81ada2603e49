"""`orarl data prepare` on dialogues, and on the layouts of LLaVA, ms-swift and Video-R1."""

from pathlib import Path

import pytest

from tests.data.test_records import KEEP, records, write
from tests.tiny_vision import write_image

MATH = "--task", "math"
BOXES = "--task", "rec", *KEEP


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def llava(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


def first_lines(row):
    return [(message["role"], message["content"].partition("\n")[0]) for message in row["prompt"]]


@pytest.mark.parametrize(("field", "spell"), [("messages", chat), ("Conversations", llava)])
def test_each_question_becomes_a_row_with_its_history(prepare, check, field, spell):
    dialogues = [spell(f"What is {n} + 1?", rf"\boxed{{{n + 1}}}", "Double it.", str(2 * n + 2)) for n in (2, 3)]
    prepared = prepare(records(*({field: turns, "system": "Be brief."} for turns in dialogues)), *MATH)
    assert prepared.truths == [rf"\boxed{{{n}}}" for n in (3, 6, 4, 8)]
    assert first_lines(prepared.rows[1]) == [
        ("system", "Be brief."),
        ("user", "What is 2 + 1?"),
        ("assistant", r"\boxed{3}"),
        ("user", "Double it."),
    ]
    assert prepared.rows[1]["extra_info"]["origin"] == "a.jsonl, line 1, question 2"
    assert check(prepared.path)["ok"]
    again = prepare(prepared.path, out="again.parquet")
    assert [row["prompt"] for row in again.rows] == [row["prompt"] for row in prepared.rows]


def test_an_answer_in_its_own_field_belongs_to_the_last_question(prepare):
    [row] = prepare(records({"messages": chat("1 + 1?", "2", "2 + 2?"), "answer": 4}), *MATH).rows
    assert ([text for _, text in first_lines(row)], row["reward_model"]["ground_truth"]) == (
        ["1 + 1?", "2", "2 + 2?"],
        r"\boxed{4}",
    )


def test_a_row_shows_only_the_images_so_far_and_earlier_boxes_are_rescaled(prepare):
    turns = chat("<image>The cup.", "[20, 10, 100, 50]", "<image>The mug.", "[0, 0, 20, 10]", "And?")
    record = {"messages": turns, "images": ["a.png", "b.png"], "width": 200, "height": 100}
    prepared = prepare(records(record), *BOXES, "--boxes", "pixels")
    assert [len(row["images"]) for row in prepared.rows] == [1, 2]
    assert prepared.truths == ["[100, 100, 500, 500]", "[0, 0, 100, 100]"]
    assert prepared.rows[1]["prompt"][1]["content"] == "[100, 100, 500, 500]"
    assert "it has no annotation" in prepared.reasons["line 1, question 3"]


def test_easyr1_gets_a_dialogue_as_text_that_names_its_speakers(prepare):
    rows = prepare(records({"messages": chat("1 + 1?", "2", "Again?", "3")}), *MATH, "--trainer", "easyr1").rows
    assert rows[1]["problem"].startswith("User: 1 + 1?\n\nAssistant: 2\n\nUser: Again?\n")


@pytest.mark.parametrize(
    ("turns", "reason"),
    [
        ([*chat("a", "1"), {"role": "tool", "content": "2"}], "not a plain turn"),
        ([*chat("a", "1"), {"role": "assistant", "content": "2"}], "two turns of the assistant"),
        (chat(*"12" * 101), "at most 200 turns"),
    ],
)
def test_a_dialogue_that_cannot_be_read_whole_is_left_out(prepare, turns, reason):
    assert reason in prepare(records({"messages": turns}, {"messages": chat("b", "1")}), *MATH).reasons["line 1"]


def test_ms_swift_s_objects_fill_their_placeholders(prepare):
    write_image(Path("a.png"), 200, 100)
    turns = chat("<image>Find the <ref-object> beside <bbox>.", "<ref-object><bbox><bbox>")
    pixels = {"ref": ["cups", "cups"], "bbox": [[0, 0, 2, 1], [20, 10, 100, 50], [0, 0, 200, 100]]}
    shares = {"ref": ["mugs", "mugs"], "bbox": [[0, 0, 0.1, 0.1]] * 3, "bbox_type": "norm1"}
    surplus = pixels | {"ref": ["a", "b", "c"]}
    file = records(*({"messages": turns, "images": ["a.png"], "objects": o} for o in (pixels, shares, surplus)))
    prepared = prepare(file, *BOXES)
    assert first_lines(prepared.rows[0]) == [("user", "<image>Find the cups beside [0, 0, 10, 10].")]
    assert prepared.truths[0] == "[[100, 100, 500, 500], [0, 0, 1000, 1000]]"
    assert prepared.truths[1].startswith("[[0, 0, 100, 100]")
    assert "fewer <ref-object> placeholders" in prepared.reasons["line 3"]


def test_video_r1_s_kinds_of_question_get_their_tasks_and_media(prepare):
    kinds = [("multiple choice", "video", "B"), ("numerical", "image", "4"), ("regression", "video", "1.4")]
    rows = [
        {"problem": kind, "problem_type": kind, "data_type": medium, "path": "./x", "process": "<think>Hm.</think>"}
        | {"solution": f"<answer>{answer}</answer>", "options": ["A. x", "B. y"] if answer == "B" else []}
        for kind, medium, answer in [*kinds, ("free-form", "video", "A dog runs.")]
    ]
    prepared = prepare(records(*rows), *KEEP)
    found = [(row["data_source"], len(row["images"]), len(row["videos"])) for row in prepared.rows]
    assert found == [("video_qa", 0, 1), ("math", 1, 0), ("spatial_intelligence", 0, 1)]
    assert prepared.truths == ["B", r"\boxed{4}", "1.4"]
    assert prepared.reasons == {"line 4": "no_task: no task is meant by problem_type 'free-form'"}
    assert "Columns that were not used: process." in prepared.printed


def test_a_table_may_spell_a_dialogue_as_text(prepare):
    cell = str(chat("1 + 1?", "2", "Again?", "3"))
    assert prepare(write("a.csv", f'messages\n"{cell}"\n'), *MATH).truths == [r"\boxed{2}", r"\boxed{3}"]
