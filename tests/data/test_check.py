"""`orarl data check`, on data that we did not prepare."""

import functools
from pathlib import Path

import pandas
import pytest

from orarl.cli.main import main
from tests.annotated import write_records
from tests.tiny_model import save_tiny_model
from tests.tiny_vision import write_image, write_video
from tests.verl_data import gsm8k_row
from tests.verl_data import row as any_row

REWARD = """
async def grade(data_source, solution_str, ground_truth, extra_info, prefix=""):
    print("chatter")
    return {"score": 10 / int(ground_truth) * (solution_str == prefix + ground_truth)}
"""


row = functools.partial(any_row, index=0)


def table(name, rows):
    pandas.DataFrame(rows).to_parquet(name)
    return name


def faults(report):
    return {kind: [example.split(":")[0] for example in found["examples"]] for kind, found in report["faults"].items()}


def clip(question, truth, video):
    return row("temporal_grounding", f"<video>{question}", truth) | {"videos": [{"video": video}]}


def test_each_fault_is_found_counted_and_shown_with_its_fix(check, capsys):
    whole = write_video(Path("a.mp4"), seconds=12, movflags="faststart").read_bytes()
    Path("cut.mp4").write_bytes(whole[: len(whole) // 2])
    Path("text.mp4").write_text("not found")
    Path("copy.mp4").write_bytes(write_video(Path("val.mp4"), seed=1).read_bytes())
    rows = [
        clip("good", "[1, 12]", "a.mp4"),
        clip("missing", "soon", "a.mp4"),
        clip("long", f"[0.{'123456789' * 2}, 1.23456789]", "a.mp4"),
        clip("late", "[1, 13]", "a.mp4"),
        clip(" good", "[1, 2]", "./a.mp4"),
        *(clip("file", "[1, 2]", f"{name}.mp4") for name in ("none", "cut", "text", "copy")),
        clip("<video>", "[1, 2]", "a.mp4"),
    ]
    files = table("t.parquet", rows), "--val", table("v.parquet", [clip("other", "[1, 2]", "val.mp4")])
    report = check(*files, "--tokenizer", save_tiny_model(Path("model")), "--max-response-length", 40)
    assert faults(report) == {
        kind: [f"t.parquet, row {number}" for number in numbers]
        for kind, numbers in {
            "oracle_missing": [2],
            "oracle_too_long": [3],
            "span_beyond_clip": [4],
            "duplicate": [5],
            "media_missing": [6],
            "media_unreadable": [7, 8],
            "leak": [9],
            "unreadable_row": [10],
        }.items()
    }
    counts = report["tasks"]["temporal_grounding"]
    assert (counts["train"], counts["val"], counts["faults"]["media_unreadable"], report["unchecked"]) == (10, 1, 2, [])

    assert main(["data", "check", *files, "--examples", "1"]) == 1
    printed = capsys.readouterr().out
    assert "media_unreadable: 2 row(s)\n  - t.parquet, row 7" in printed
    assert "and 1 more (--examples all lists them).\n  Fix: Fetch" in printed
    assert "Not checked: the oracles' lengths (give --tokenizer)." in printed


def test_images_may_be_embedded_or_frames_and_boxes_must_be_thousandths(check):
    picture = write_image(Path("a.png"), 256, 256).read_bytes()
    boxes = [("[1, 2, 3, 4]", picture), ("[1, 2, 3, 1400]", picture + b" "), ("[1, 2, 3, 4]", picture[:200])]
    rows = [row("refcoco", "<image>", truth) | {"images": [{"bytes": data, "path": None}]} for truth, data in boxes]
    expected = {"box_outside_image": ["t.parquet, row 2"], "media_unreadable": ["t.parquet, row 3"]}
    assert faults(check(table("t.parquet", rows))) == expected

    videos = [["a.png", "a.png"], ["a.png", "b.png"], {"video": "a.mp4", "fps": None}]
    file = write_records(Path("t.jsonl"), [row("mc", "<video>", "A") | {"videos": [video]} for video in videos])
    assert faults(check(file)) == {"media_missing": ["t.jsonl, line 2"], "unreadable_row": ["t.jsonl, line 3"]}


def test_an_image_s_bare_path_entry_needs_the_feature_of_datasets(check):
    import datasets

    rows = [row("mc", "<image>", "A") | {"images": [{"bytes": None, "path": str(write_image(Path("a.png")))}]}]
    assert faults(check(table("t.parquet", rows))) == {"unreadable_row": ["t.parquet, row 1"]}
    datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image())).to_parquet("t.parquet")
    assert check("t.parquet")["ok"]


def test_the_user_s_reward_function_scores_the_oracles(check):
    Path("reward.py").write_text(REWARD)
    file = table("t.parquet", [row("video_qa", truth, truth) for truth in ("1", "2", "0")])
    reward = "--reward", "reward.py", "--reward-name", "grade", "--full-score", 10
    expected = {"oracle_below_full_score": ["t.parquet, row 2"], "reward_failed": ["t.parquet, row 3"]}
    assert faults(check(file, *reward)) == expected
    assert check(table("b.parquet", [row("video_qa", "?", "1")]), *reward)["oracle_writers"][0].startswith(
        "The oracles of video_qa are written without orarl's tasks"
    )
    reward += "--reward-kwargs", '{"prefix": "="}'
    assert check(file, *reward)["faults"]["oracle_below_full_score"]["rows"] == 2
    assert faults(check(file, *reward, "--oracle-template", "={answer}")) == expected


def test_verl_s_data_gets_verl_s_reward_function_and_leaks_under_another_instruction(check, prepare):
    rows = [gsm8k_row(f"{n} + 1?", f"{n} + 1\n#### {n + 1}", n) for n in range(3)]
    rows[2]["extra_info"]["answer"] = "#### 9"
    file = write_records(Path("val.jsonl"), [{"question": "0 + 1?", "answer": "#### 1"}])
    report = check(table("t.parquet", rows), "--val", prepare(file).path)
    assert faults(report) == {"leak": ["t.parquet, row 1"], "oracle_below_full_score": ["t.parquet, row 3"]}
    assert [name.partition(".")[0] for name in report["reward_functions"]] == ["orarl", "verl"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none.parquet"], "Cannot read none.parquet"),
        (["t.csv"], "Run orarl data prepare on it"),
        (["t.parquet", "--reward", "none.py"], "Cannot load none.py"),
        (["t.parquet", "--reward", "pkg://json"], "has no function compute_score"),
        (["t.parquet", "--max-response-length", "9"], "needs --tokenizer"),
        (["t.parquet", "--oracle-key", "solution"], "is not a column"),
        (["new.parquet"], "has orarl_format 3, but this orarl reads 2"),
    ],
)
def test_a_wrong_command_says_what_to_change(arguments, message, capsys):
    table("t.parquet", [row("mc", "?", "A")])
    table("new.parquet", [row("mc", "?", "A", orarl_format=3)])
    assert main(["data", "check", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_bare_answers_are_counted_and_explained_and_are_no_fault(check):
    rows = [
        row("math_dapo", "1 + 3?", "4"),
        row("math_dapo", "2 + 2?", "4", solution="Add."),
        row("video_qa", "?", "B"),
    ]
    report = check(table("train.parquet", rows))
    assert (report["ok"], report["bare_oracles"]["withheld"], report["bare_oracles"]["kept"]) == (True, 1, 1)
    assert "1 of 2 oracles of math_dapo are bare answers" in report["bare_oracles"]["notes"][0]
    assert check("train.parquet", "--oracle-bare", "always")["bare_oracles"] == {"withheld": 0, "kept": 2, "notes": []}
