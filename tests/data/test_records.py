"""`orarl data prepare` on records: their fields, their faults, and files as people save them."""

import io
import json
from pathlib import Path

import pandas
import pytest
from PIL import Image

from orarl import compute_score, oracle_text
from orarl.samples.readers import read_records
from orarl.tasks.registry import BUILT_IN, TASKS
from tests.annotated import POINTS, RECORDS, TEXT_TASKS, write_media, write_records
from tests.tiny_vision import write_image, write_video

KEEP = "--missing-media", "keep"
SPANS = "--task", "temporal", *KEEP
TABLE = 'video,query,start,end\na.mp4,"a café, at night",3,65.5\nb.mp4,a run,0.5,2\n'
ROWS = pandas.read_csv(io.StringIO(TABLE)).to_dict("records")
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def records(*rows):
    return write_records(Path("a.jsonl"), rows)


def test_every_family_becomes_rows_whose_oracles_score_one(prepare, check, tmp_path):
    write_media(tmp_path)
    prepared = prepare(records(*RECORDS))
    assert [row["data_source"] for row in prepared.rows] == [task for task in BUILT_IN if task not in TEXT_TASKS]
    for row, record in zip(prepared.rows, RECORDS, strict=True):
        task, truth, extra = row["data_source"], row["reward_model"]["ground_truth"], row["extra_info"]
        assert oracle_text(task, truth, extra) == oracle_text(task, record["answer"], record)
        assert compute_score(task, oracle_text(task, truth, extra), truth, extra)["score"] == 1
    question = prepared.rows[5]
    assert question["prompt"][0]["content"].startswith("<image><image>\nWhich?\nA. up\nB. down\nGive the letter")
    assert [image["image"] for image in question["images"]] == [str(tmp_path / "5.png"), str(tmp_path / "6.png")]
    assert check(prepared.path)["ok"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.csv", TABLE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mac.csv", TABLE.replace("\n", "\r")),
        ("excel.csv", 'Query;;;\n\nVideo;QUERY; Start;End\n;;;\na.mp4;"a café, at night";3;65,5\nb.mp4;a run;0,5;2'),
        (
            "clock.tsv",
            "video\tquery\tstart\tend\na.mp4\ta café, at night\t0:03\t1:05.5\nb.mp4\ta run\t.5s\t2\n".encode("utf-16"),
        ),
        ("index.csv", pandas.DataFrame(ROWS).to_csv()),
        ("lines.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-16")),
        ("strings.jsonl", "\n".join(json.dumps({k.title(): str(v) for k, v in row.items()}) for row in ROWS)),
        ("lines.json", LINES),
        ("array.json", json.dumps(ROWS, indent=1)),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS}, indent=1)),
        ("table.parquet", pandas.DataFrame(ROWS).to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_files_as_people_save_them_give_the_same_rows(prepare, name, content):
    def essence(file):
        prepared = prepare(file, *SPANS)
        return [(row["prompt"], row["videos"], row["reward_model"]) for row in prepared.rows], prepared.left_out

    assert essence(write(name, content)) == essence(write("clean.csv", TABLE))
    assert prepare(name, *SPANS).truths == ["[[3, 65.5]]", "[[0.5, 2]]"]


@pytest.mark.parametrize("indent", [None, 1])
def test_the_items_of_an_array_are_whole_and_numbered(prepare, indent):
    rows = [{"question": "é" * size + "\\", "answer": 10**size + 0.5, "x": [True, None]} for size in range(1, 14)]
    prepared = prepare(write("a.json", json.dumps(rows, indent=indent)), "--task", "math")
    assert [row["extra_info"]["question"] for row in prepared.rows] == [row["question"] for row in rows]
    assert prepared.rows[1]["extra_info"]["origin"] == "a.json, item 2 of the array on line 1"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_s_numbers_are_read_as_python_reads_them(encoding):
    numbers = [10**30 + 1, 0.1, 1e-320, float("inf"), float("nan")]
    path = Path(write("a.json", json.dumps([{"n": number} for number in numbers], indent=1).encode(encoding)))
    assert [repr(record.value["n"]) for record in read_records(path, ())] == list(map(repr, numbers))


def test_every_bad_row_is_listed_with_its_line_and_the_rest_go_on(prepare):
    good = {"question": "a", "answer": [1, 2], "video": "a.mp4"}
    changes = [{}, {"answer": "soon"}, {"answer": None}, {"question": " "}, {"question": "<video><video>"}]
    changes += [
        {"question": "\ud83d"},
        {"question": "a ", "answer": [1, 3]},
        {"video": ["b.mp4", None]},
        {"question": "b"},
    ]
    lines = [json.dumps(good | change) for change in changes]
    prepared = prepare(write("a.jsonl", "\n".join(['{"question": "torn', "7", *lines])), *SPANS)
    assert len(prepared.rows) == 2
    expected = {
        1: "unreadable: this is not valid JSON",
        2: "unreadable: it must hold an object",
        4: "bad_annotation: its temporal_grounding annotation is unusable: 'soon'",
        5: "unreadable: it has no annotation",
        6: "unreadable: its `question` holds no question",
        7: "unreadable: its markers",
        8: "unreadable: 'utf-8' codec",
        10: "unreadable: None is not the path",
        9: "duplicate: it repeats a.jsonl, line 3",
    }
    assert [(entry["file"], entry["line"]) for entry in prepared.left_out] == [("a.jsonl", line) for line in expected]
    assert {line: prepared.reasons[f"line {line}"][: len(reason)] for line, reason in expected.items()} == expected
    assert "2 of 11 rows will train" in prepared.printed


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "[" * 10**4, "line 3: JSON may be nested at most 100 deep"),
        ("a.jsonl", '{"question": ' + "[" * 100 + "]" * 100 + "}", "line 1: JSON may be nested at most 100 deep"),
        ("a.jsonl", LINES + '{"question": "' + "a" * 10**6, "line 3: a record may have at most 100,000 characters"),
        ("a.csv", TABLE + "a" * 10**6, "line 4: a record may have at most 100,000 characters"),
        ("a.json", json.dumps(ROWS)[:-1], "not valid JSON"),
        ("a.csv", TABLE.encode("cp1252"), "a.csv is not valid utf-8, near b'o,query"),
        ("a.jsonl", "", "None of the 0 rows"),
        ("a.jsonl", '{"caption": "a", "answer": [1, 2]}', "Its fields are caption, answer; --field question=NAME"),
        ("a.xlsx", "", "must end in"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_file_beyond_the_limits_or_without_a_usable_row_is_refused(refused, monkeypatch, name, content, message):
    monkeypatch.setattr("orarl.samples.readers.MAX_RECORD", 100_000)
    assert message in refused(write(name, content), *SPANS)
    assert not list(Path().glob("out/*"))


def test_fields_have_other_names_and_messages_bring_their_media(prepare, tmp_path):
    user = [{"type": "text", "text": "Find "}, {"type": "video", "video": "a.mp4", "fps": 1}]
    turns = [("system", "Be brief."), ("user", user), ("assistant", "1 to 2")]
    chat = {"messages": [{"role": role, "content": content} for role, content in turns]}
    others = {"prompt": "b", "oracle_labels": {"start": 1, "end": 2}, "video_path": "b.mp4", "source": "mine"}
    first, second = prepare(records(chat, others), *SPANS, "--media-root", "clips").rows
    assert [message["content"][:12] for message in first["prompt"]] == ["Be brief.", "Find <video>"]
    assert (first["videos"][0]["video"], first["videos"][0]["fps"]) == (str(tmp_path / "clips/a.mp4"), 1)
    assert (second["reward_model"], second["extra_info"]["source"]) == (first["reward_model"], "mine")

    table = write("b.csv", "Clip Name,caption,question,when\nc.mp4,a jump,unrelated,3-4\n")
    fields = [f"--field={pair}" for pair in ("video=Clip Name", "question=caption", "answer=when")]
    assert prepare(table, *SPANS, *fields).rows[0]["extra_info"]["question"] == "a jump"


def test_a_record_without_a_task_or_media_stops_with_the_flag(refused, prepare):
    file = records({"problem_type": "captioning", "question": "a", "answer": [1, 2], "clip": "a.mp4"})
    assert "line 1: no task is meant by problem_type 'captioning'. Name one with --task" in refused(file)
    assert "it names no image or video. Name their column with --field" in refused(file, "--task", "temporal")
    write_video(Path("a.mp4"), seconds=5)
    prepared = prepare(write("a.csv", TABLE), "--task", "temporal", "--missing-media", "drop")
    assert (len(prepared.rows), prepared.left_out[0]["kind"]) == (1, "missing_media")


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"options": ["A. x", "B) a cat"]}, "B"),
        ({"options": '["x", "a cat"]'}, "A cat"),
        ({"options": {"A": "x", "B": "a cat"}}, "(b)"),
        ({"options": "A. x\nB. a cat"}, "B. a cat"),
        ({"choices": ["x", "a cat"]}, "B"),
        ({"A": "x", "B": "a cat"}, "b"),
    ],
)
def test_options_join_the_question(prepare, options, answer):
    good = {"task": "mc", "question": "What?", "video": "a.mp4", "answer": answer, **options}
    prepared = prepare(records(good, good | {"answer": "C"}, good | {"answer": 1}), *KEEP)
    assert (prepared.rows[0]["extra_info"]["question"], prepared.truths) == ("What?\nA. x\nB. a cat", ["B"])
    assert "none of its 2 options" in prepared.reasons["line 2"]
    assert "--option-numbers from-0, from-1 or text" in prepared.reasons["line 3"]


def test_a_number_that_may_be_an_option_or_its_place_needs_the_flag(prepare, refused):
    file = records({"task": "mc", "question": "How many?", "video": "a.mp4", "options": "[2, 3, 0.5]", "answer": 2})
    assert "line 1: its answer 2 could be an option's text or its place" in refused(file, *KEEP)
    for meaning, letter in {"text": "A", "from-1": "B", "from-0": "C"}.items():
        prepared = prepare(file, *KEEP, "--option-numbers", meaning)
        assert (prepared.rows[0]["extra_info"]["question"], prepared.truths) == (
            "How many?\nA. 2\nB. 3\nC. 0.5",
            [letter],
        )


def test_absent_options_are_reported_and_a_sum_s_terms_are_none(prepare, refused):
    file = records({"task": "mc", "question": "What?", "video": "a.mp4", "candidates": ["x", "y"], "answer": "B"})
    assert "1 kept, no options" in prepare(file, *KEEP).printed
    assert "no options" not in prepare(file, *KEEP, "--field", "options=candidates").printed
    assert "the column candidate, which no row of a.jsonl has" in refused(file, *KEEP, "--field", "options=candidate")
    sums = [{"question": question, "a": 2, "b": 3, "answer": 8} for question in ("2\u00b3?", "23?")]
    assert [row["extra_info"]["question"] for row in prepare(records(*sums), "--task", "math").rows] == [
        "2\u00b3?",
        "23?",
    ]


def test_a_box_s_width_is_not_the_image_s(prepare):
    write_image(Path("a.png"), 200, 100)
    file = write("a.csv", "question,image,x,y,width,height\na,a.png,20,10,80,40")
    flags = "--task", "rec", "--boxes", "pixels", "--field", "w=width", "--field", "h=height"
    assert prepare(file, *flags).truths == ["[100, 100, 500, 500]"]


def test_a_tsv_may_quote_its_cells_and_one_whose_quote_never_closes_is_refused(prepare, refused):
    prepared = prepare(write("a.tsv", 'answer\tquestion\n1\t"two\nlines"\n2\ta 5" disk'), "--task", "math")
    assert [row["extra_info"]["question"] for row in prepared.rows] == ["two\nlines", 'a 5" disk']
    assert prepared.rows[-1]["extra_info"]["origin"] == "a.tsv, line 4"
    assert "line 2 is not valid CSV" in refused(write("a.tsv", 'answer\tquestion\n1\t"open\n2\tb'), "--task", "math")


def test_prepared_data_prepared_again_is_the_same(prepare):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]
    [first] = prepare(records({"messages": messages, "video": "a.mp4", "answer": [1, 2]}), *SPANS, out="a.parquet").rows
    [again] = prepare("a.parquet", *KEEP).rows
    again["extra_info"]["origin"] = first["extra_info"]["origin"]
    assert again == first


@pytest.mark.parametrize(
    ("fields", "unit"),
    [
        ({"answer": [20, 10, 100, 50]}, "pixels"),
        ({"answer": "(20,10),(100,50)"}, "pixels"),
        ({"x": 20, "y": 10, "w": 80, "h": 40}, "pixels"),
        ({"x": 20, "y": 10, "w": 80, "h": 40}, "pixels-xywh"),
        ({"answer": {"bbox": [40, 20, 160, 80]}, "width": "400", "height": 200}, "pixels-xywh"),
        ({"x1": 0.1, "y1": 0.1, "x2": 0.5, "y2": 0.5}, "fractions"),
        ({"answer": [100, 100, 500, 500]}, "thousandths"),
    ],
)
def test_boxes_need_their_unit_and_become_thousandths(prepare, refused, fields, unit):
    write_image(Path("a.png"), 200, 100)
    file = records({"question": "a", "image": "a.png", **fields})
    assert "--boxes thousandths, fractions, pixels or pixels-xywh" in refused(file, "--task", "rec")
    assert prepare(file, "--task", "rec", "--boxes", unit).truths == ["[100, 100, 500, 500]"]


def test_published_boxes_are_thousandths_unless_they_cannot_be(prepare, refused):
    write_video(Path("a.mp4"), width=2000, height=16)
    tube = {"task": "stvg", "question": "a", "video": "a.mp4", "answer": {"time": [1, 2], "boxes": [[0, 0, 900, 8]]}}
    file = records(tube, tube | {"question": "b", "answer": {"time": [1, 2], "boxes": [[0, 0, 1200, 8]]}})
    assert "line 2: its coordinates reach 1200" in refused(file)
    assert "outside the image" in prepare(file, "--boxes", "thousandths").reasons["line 2"]
    assert prepare(file, "--boxes", "pixels").truths[1] == '{"time": [1, 2], "boxes": {"1": [0, 0, 600, 500]}}'


def test_the_reward_gets_the_subtype_the_mask_and_the_frame_rate(prepare, check):
    count = {"problem_type": "object_counting", "question": "a", "answer": "about 3", "video": "a.mp4"}
    assert prepare(records(count), "--task", "vsi", *KEEP).rows[0]["extra_info"]["problem_type"] == "object_counting"

    frames = {"0": {"size": [100, 100], "counts": [10000]}, "20": {"size": [100, 100], "counts": [0, 100, 9900]}}
    record = {"task": "segmentation", "question": "a", "videos": [{"path": "a.mp4", "fps": 10}]}
    record |= {"segmentation_output": {"segmentation_rle": frames}}
    answers = [
        {"time": 2, "boxes": [0, 0, 10, 1000]},
        {"time": 2, "boxes": [0, 0, 20, 1000]},
        {"time": 0, "boxes": [0, 0, 9, 9]},
    ]
    rows = [record | {"question": str(answer), "answer": answer | POINTS} for answer in answers]
    prepared = prepare(records(*rows), *KEEP)
    assert prepared.reasons["line 3"].endswith("scores 0")
    assert len(prepared.rows) == 1
    assert check(prepared.path, "--skip-media")["ok"]


def test_embedded_images_and_verl_s_own_layout_are_read(prepare, check):
    picture = {"bytes": write_image(Path("a.png")).read_bytes(), "path": None}
    pandas.DataFrame([{"task": "mc", "problem": "<image>?", "answer": "A", "images": [picture]}]).to_parquet(
        "a.parquet"
    )
    first = prepare("a.parquet", out="first.parquet")
    assert check(first.path)["ok"]
    from qwen_vl_utils import fetch_image

    assert fetch_image(first.rows[0]["images"][0], 16).tobytes() == Image.open("a.png").tobytes()
    [again] = prepare("first.parquet").rows
    assert again | {"extra_info": 0} == first.rows[0] | {"extra_info": 0}


def test_a_user_s_task_gets_its_annotation_and_fields_with_their_types(prepare, check, monkeypatch):
    monkeypatch.setitem(TASKS, "range", None)
    code = """
from orarl import compute_score, register_task
register_task("range", parse=lambda truth, extra: truth["low"] + extra["step"], oracle=str, instruction="Count.",
              score=lambda response, number: response == str(number))
"""
    file = records({"task": "range", "question": "Next?", "answer": {"low": 3}, "step": 2})
    prepared = prepare(file, "--register", write("mine.py", code))
    [row] = prepared.rows
    assert row["prompt"][0]["content"] == "Next?\nCount."
    assert oracle_text("range", row["reward_model"]["ground_truth"], row["extra_info"]) == "5"
    assert check(prepared.path, "--reward", "mine.py")["ok"]
    TASKS.pop("range")
    assert "Next: orarl data check out/train.parquet --register mine.py" in prepared.printed
    assert check(prepared.path, "--register", "mine.py")["ok"]


def test_control_characters_from_a_file_do_not_reach_the_terminal(prepare):
    printed = prepare(records({"question": "a", "answer": [1, 2], "video": "\x1b[2J.mp4"}), *SPANS).printed
    assert "\x1b" not in printed
    assert r"\x1b[2J.mp4" in printed
