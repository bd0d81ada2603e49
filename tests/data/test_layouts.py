"""Public data sets as their authors lay them out. Each is recognised without a flag."""

import json
import os
import pickle
from pathlib import Path

import pandas
import pytest

from tests.tiny_vision import write_image, write_video


def media_of(prepared):
    entries = (entry for row in prepared.rows for entry in (*row["images"], *row["videos"]))
    return [os.path.relpath(entry.get("image") or entry["video"]) for entry in entries]


def test_charades_ends_past_the_clip_are_found_and_trimmed(prepare, check):
    write_video(Path("videos/AO8RW.mp4"), seconds=3)
    lines = ["AO8RW 0.0 1.5##a person sits.", "", "AO8RW 2 9.5##a person ## stands.", "AO8RW 5 6##late.", "AO8RW 1##no"]
    Path("sta.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    kept = prepare("sta.txt", "--media-root", "videos", "--late-spans", "keep")
    assert (kept.truths, list(kept.reasons)) == (["[[0, 1.5]]", "[[2, 9.5]]", "[[5, 6]]"], ["line 5"])
    late = check(kept.path)["faults"]["span_beyond_clip"]
    assert late["examples"][0].endswith("(from sta.txt, line 3): it reaches 9.5 s, in a clip of 3 s")
    assert "without --late-spans keep" in late["fix"]

    trimmed = prepare("sta.txt", "--media-root", "videos")
    assert (trimmed.truths, trimmed.left_out[0]["kind"]) == (["[[0, 1.5]]", "[[2, 3]]"], "late_span")
    assert "1 kept, trimmed" in trimmed.printed
    assert check(trimmed.path)["ok"]
    assert len(prepare("sta.txt", "--media-root", "videos", "--late-spans", "drop").rows) == 1


def test_activitynet(prepare):
    write_video(Path("v1-3/train/v_Ab-C.mkv"))
    video = {"duration": 3, "timestamps": [[0.5, 2], [3, 1], [2, 2]], "sentences": ["One.", " Two.", "Three."]}
    Path("train.json").write_text(json.dumps({"v_Ab-C": video, "v_odd": video | {"sentences": ["One."]}}))
    prepared = prepare("train.json")
    assert prepared.truths == ["[[0.5, 2]]", "[[1, 3]]", "[[2, 2]]"]
    assert set(media_of(prepared)) == {"v1-3/train/v_Ab-C.mkv"}
    assert "do not pair up" in prepared.reasons["video v_odd"]


def test_got10k_shows_each_second_s_frame_and_skips_absent_ones(prepare, check):
    for name, frames in (("train/seq1", 35), ("train/seq2", 12), ("train/short", 5)):
        for number in range(frames):
            write_image(Path(name, f"{number + 1:08}.jpg"), 200, 100, seed=(frames, number))
        Path(name, "groundtruth.txt").write_text("".join(f"{n}.0000,10,180,40\n" for n in range(frames)))
    Path("train/seq1/absence.label").write_text("".join(f"{int(n == 20)}\n" for n in range(35)))
    prepared = prepare("train")
    assert prepared.truths[0] == '{"boxes": {"1": [50, 100, 950, 500], "3": [150, 100, 1000, 500]}}'
    assert media_of(prepared)[:4] == [f"train/seq1/000000{tens}1.jpg" for tens in range(4)]
    assert (
        "Second 3: <image>\nAt second 0 the object is at [0, 100, 900, 500]."
        in prepared.rows[0]["prompt"][0]["content"]
    )
    assert list(prepared.reasons) == ["sequence short"]
    assert check(prepared.path)["ok"]

    Path("train/seq2/groundtruth.txt").write_text("1,2,3,4\n")  # as in the test set
    overlap = prepare("train/seq1", "--benchmark", "train/seq2")
    assert (len(overlap.rows), overlap.manifest["benchmarks"][0]["rows"]) == (1, 1)


def write_refcoco(references):
    write_image(Path("images/train2014/COCO_1.jpg"), 200, 100)
    images = [{"id": 1, "file_name": "COCO_1.jpg", "width": 200, "height": 100}]
    annotations = [{"id": 7, "bbox": [20.0, 10.0, 80.0, 40.5], "segmentation": [[1, 2]]}]
    Path("instances.json").write_text(json.dumps({"info": {}, "images": images, "annotations": annotations}))
    Path("refs(unc).p").write_bytes(pickle.dumps(references, protocol=0))


def test_refcoco_trains_on_its_training_split_and_is_rescaled(prepare):
    reference = {"ann_id": 7, "image_id": 1, "split": "train", "sentences": [{"sent": "left cat"}, {"raw": "Cat!"}]}
    write_refcoco([reference, reference | {"ann_id": 8}, reference | {"split": "testA", "sentences": [{"sent": "x"}]}])
    prepared = prepare("refs(unc).p", "--media-root", "images")
    assert prepared.truths == ["[100, 100, 500, 505]"] * 2
    assert [entry["kind"] for entry in prepared.left_out] == ["unreadable", "other_split"]


def test_a_pickle_s_code_is_not_run(refused):
    class Touches:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    write_refcoco([{"split": Touches()}])
    assert "runs no code from a pickle" in refused("refs(unc).p")
    assert not Path("ran").exists()


def test_next_qa_counts_its_answers_from_0(prepare):
    write_video(Path("1106/4010069381.mp4"))
    rows = [f"4010069381,369,640,480,why {answer},{answer},1,CW,a,b,None,4,e" for answer in (0, 4, 5)]
    Path("val.csv").write_text(
        "\n".join(["video,frame_count,width,height,question,answer,qid,type,a0,a1,a2,a3,a4", *rows])
    )
    prepared = prepare("val.csv")
    assert (prepared.truths, list(prepared.reasons)) == (["A", "E"], ["line 4"])
    assert prepared.rows[0]["extra_info"]["question"] == "why 0\nA. a\nB. b\nC. None\nD. 4\nE. e"


@pytest.mark.parametrize("name", ["test.parquet", "test.jsonl", "test.csv"])
def test_vsi_bench(prepare, name):
    write_video(Path("scannet/scene0001_00.mp4"))
    scene = {"dataset": "scannet", "scene_name": "scene0001_00"}
    table = pandas.DataFrame(
        [
            scene
            | {"question_type": "room_size_estimation", "question": "Size?", "options": None, "ground_truth": "26.4"},
            scene
            | {
                "question_type": "route_planning",
                "question": "Way?",
                "options": ["A. left", "B. right"],
                "ground_truth": "B",
            },
        ]
    )
    table.to_parquet("test.parquet")
    table.to_json("test.jsonl", orient="records", lines=True)
    table.to_csv("test.csv")
    prepared = prepare(name)
    assert (prepared.truths, set(media_of(prepared))) == (["26.4", "B"], {"scannet/scene0001_00.mp4"})
    assert [row["extra_info"]["question"] for row in prepared.rows] == ["Size?", "Way?\nA. left\nB. right"]


def test_qvhighlights_keeps_every_window_and_its_blind_test_file_is_a_benchmark(prepare, refused):
    rows = [{"qid": n, "query": "a", "vid": f"x_{n}.0_150.0", "duration": 150} for n in range(2)]
    Path("test.jsonl").write_text(json.dumps(rows[1]))
    Path("train.jsonl").write_text("\n".join(json.dumps(row | {"relevant_windows": [[2, 4], [8, 10]]}) for row in rows))
    prepared = prepare("train.jsonl", "--benchmark", "test.jsonl", "--missing-media", "keep")
    assert (prepared.truths, media_of(prepared)) == (["[[2, 4], [8, 10]]"], ["x_0.0_150.0.mp4"])
    assert "it has no annotation" in refused("test.jsonl", "--missing-media", "keep")


def test_real_qvhighlights_has_no_videos(prepare, refused, check, shared_file):
    file = shared_file("data/qvhighlights.jsonl")
    assert "line 1: there is no file" in (message := refused(file))
    assert "--missing-media keep" in message
    prepared = prepare(file, "--missing-media", "keep", "--held-out", 10)
    files = prepared.path, "--val", "out/train.held_out.parquet"
    assert check(*files, "--skip-media")["tasks"] == {"temporal_grounding": {"train": 90, "val": 10, "faults": {}}}
    assert check(*files)["faults"]["media_missing"]["rows"] == 100


def test_real_gsm8k(prepare, check, shared_file):
    train, validation = (shared_file(f"data/gsm8k-{part}.jsonl") for part in ("train", "val"))
    report = check(prepare(train, "--benchmark", validation).path, "--val", prepare(validation, out="val.parquet").path)
    assert report["tasks"] == {"math": {"train": 256, "val": 64, "faults": {}}}
