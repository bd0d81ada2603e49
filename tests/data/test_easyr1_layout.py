"""Writing and checking EasyR1's layout, and our tasks as its reward function. None of it needs EasyR1."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

from orarl import OraRLError, oracle_text
from orarl.cli.main import main
from orarl.easyr1 import compute_score
from tests.annotated import RECORDS, write_media, write_records

R1V = """
REWARD_NAME, REWARD_TYPE = "r1v", "sequential"
def score(row, full=1.0):
    return {"overall": full * (row["response"] == f"<think></think><answer>{row['ground_truth']}</answer>")}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_media(tmp_path)


def prepare(records, *flags):
    source = write_records(Path("records.jsonl"), records)
    assert main(["data", "prepare", str(source), "--out", "out.parquet", "--trainer", "easyr1", *flags]) == 0
    return pyarrow.parquet.read_table("out.parquet").to_pylist()


def faults(capsys, *arguments):
    capsys.readouterr()
    main(["data", "check", *arguments, "--json"])
    return {kind: found["examples"] for kind, found in json.loads(capsys.readouterr().out)["faults"].items()}


def test_each_family_s_oracle_scores_one_from_the_annotation_alone(capsys):
    for row in prepare(RECORDS):
        packed = json.loads(row["annotation"])
        oracle = oracle_text(packed["task"], packed["ground_truth"], packed["extra_info"])
        inputs = [{"response": text, "ground_truth": row["annotation"]} for text in (oracle, "no")]
        assert compute_score(inputs) == [{"overall": s, row["data_source"]: s, "annotation_ok": 1} for s in (1, 0)]
        assert (row["problem"].count("<image>"), row["problem"].count("<video>")) == (
            len(row["images"]),
            len(row["videos"]),
        )
    assert faults(capsys, "out.parquet") == faults(capsys, "records.jsonl", "--trainer", "easyr1") == {}
    Path("1.png").unlink()
    assert list(faults(capsys, "out.parquet")) == ["media_missing"]


def test_text_has_no_media_columns_and_a_final_answer_for_other_reward_functions():
    [row] = prepare(RECORDS[-1:])
    assert (row["answer"], row["solution"], row.keys() & {"images", "videos"}) == ("4", "2 + 2 = 4\n#### 4", set())


def test_held_out_rows_have_the_same_columns_and_embedded_images_become_bytes(capsys):
    content = Path("5.png").read_bytes()
    rows = [{"problem": f"Is it {n}?", "options": ["a", "b"], "answer": "A"} for n in range(2)]
    rows[0]["images"], rows[1]["images"] = [{"bytes": content, "path": None}], [{"bytes": None, "path": "6.png"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "in.parquet")
    flags = "--task", "video_qa", "--out", "out.parquet", "--trainer", "easyr1", "--held-out", "1"
    assert main(["data", "prepare", "in.parquet", *flags]) == 0
    images = {
        pyarrow.parquet.read_table(name)["images"][0][0].as_py() for name in ("out.parquet", "out.held_out.parquet")
    }
    assert images == {content, Path("6.png").read_bytes()}
    assert faults(capsys, "out.parquet", "--val", "out.held_out.parquet") == {}


def test_a_row_with_an_image_and_a_video_is_listed_as_left_out():
    assert len(prepare([RECORDS[0], RECORDS[5] | {"videos": ["0.mp4"]}])) == 1
    assert "EasyR1 reads only one kind" in Path("out.left_out.jsonl").read_text()


def test_the_user_s_own_data_is_checked_with_their_own_reward_function(capsys):
    Path("r1v.py").write_text(R1V)
    Path("pictures").mkdir()
    Path("1.png").rename("pictures/1.png")
    rows = [{"problem": "<image>What?", "answer": "cat", "images": ["1.png"]}, {"problem": "Why?", "answer": ""}]
    write_records(Path("mine.jsonl"), [*rows, {"problem": "How?", "label": "so"}])
    flags = "mine.jsonl", "--trainer", "easyr1", "--reward", "r1v.py:score", "--image-dir", "pictures"
    found = faults(capsys, *flags)
    assert {kind: [text.split(":")[0] for text in texts] for kind, texts in found.items()} == {
        "oracle_missing": ["mine.jsonl, line 2"],
        "unreadable_row": ["mine.jsonl, line 3"],
    }
    assert "scored 0.5" in faults(capsys, *flags, "--reward-kwargs", '{"full": 0.5}')["oracle_below_full_score"][0]


def test_a_plain_ground_truth_needs_its_task_named_and_a_later_format_is_refused():
    row = {"response": "<answer>1 to 2</answer>", "ground_truth": "[1, 3]"}
    assert compute_score([row], task="temporal_grounding")[0]["overall"] == 0.5
    with pytest.raises(OraRLError, match=r"data\.answer_key=annotation"):
        compute_score([row])
    with pytest.raises(OraRLError, match="has orarl_format 3"):
        compute_score([row | {"ground_truth": '{"orarl_format": 3}'}])


def test_the_launcher_says_when_the_package_verl_is_not_easyr1():
    result = subprocess.run([sys.executable, "-m", "orarl.easyr1"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "is verl itself" in result.stderr
