"""Records that show a window of their video."""

import json
from pathlib import Path

import pytest

from orarl.models.media import decode_media, read_video
from orarl.samples.media import locate, measure
from tests.conftest import ROOT
from tests.data.test_records import KEEP, SPANS, records, write
from tests.tiny_vision import write_video

JUMP = {"question": "a jump", "video": "a.mp4", "answer": [2, 6]}


def windows(prepared):
    return [(row["videos"][0].get("video_start"), row["videos"][0].get("video_end")) for row in prepared.rows]


@pytest.mark.parametrize(
    "record",
    [
        JUMP | {"video_start": 40, "video_end": "1:10"},
        JUMP | {"video": [{"video": "a.mp4", "video_start": 40, "video_end": 70}]},
        {"video": "a.mp4", "sentence": "a jump", "timestamp": [2, 6], "video_start": 40, "video_end": 70},
    ],
)
def test_the_window_reaches_the_entry_of_the_video(prepare, check, record):
    prepared = prepare(records(record), *SPANS)
    assert (windows(prepared), prepared.truths) == ([(40, 70)], ["[[2, 6]]"])
    assert (prepared.rows[0]["extra_info"]["video_second"], prepared.manifest["orarl_format"]) == (30, 2)
    assert check(prepared.path, "--skip-media")["ok"]
    assert windows(prepare(prepared.path, *SPANS, out="again.parquet")) == [(40, 70)]


def test_the_layout_of_tvgbench_states_that_start_and_end_are_its_window(prepare):
    record = {"path": "a.mp4", "question": "a jump", "answer": "2-6", "start": 40, "end": 70, "duration": 30}
    prepared = prepare(write("a.json", json.dumps([record])), *KEEP)
    assert (windows(prepared), prepared.truths) == ([(40, 70)], ["[[2, 6]]"])


def test_two_clips_of_one_video_are_two_samples_and_a_whole_video_has_no_null(prepare, check):
    prepared = prepare(records(JUMP | {"video_end": 30}, JUMP | {"video_start": 30}, JUMP), *SPANS)
    assert windows(prepared) == [(0, 30), (30, 1e9), (0, 1e9)]
    assert check(prepared.path, "--skip-media")["ok"]


def test_times_that_may_count_from_the_video_s_start_need_the_flag(prepare, refused):
    file = records(JUMP | {"answer": [42, 46], "video_start": 40, "video_end": 70})
    assert "--clip-times clip or video" in refused(file, *SPANS)
    assert prepare(file, *SPANS, "--clip-times", "video").truths == ["[[2, 6]]"]
    assert prepare(file, *SPANS, "--clip-times", "clip", "--late-spans", "keep").truths == ["[[42, 46]]"]


def test_a_question_s_start_and_end_may_only_mark_its_evidence(prepare, refused):
    file, flags = records(JUMP | {"answer": "A", "start": 3, "end": 5}), ("--task", "mc", "--missing-media", "keep")
    assert "--field video_end=NAME. To go on without it, add --ignore start" in refused(file, *flags)
    assert windows(prepare(file, *flags, "--ignore", "start", "--ignore", "end")) == [(0, 1e9)]
    clipped = prepare(file, *flags, "--field", "video_start=start", "--field", "video_end=end")
    assert windows(clipped) == [(3, 5)]
    assert "1 kept, clip. For example, a.jsonl, line 1: the model sees its video from 3 s to 5 s" in clipped.printed


def test_a_window_in_another_unit_is_not_passed_over(prepare):
    prepared = prepare(records(JUMP | {"video": {"path": "a.mp4", "start_frame": 300}}, JUMP), *SPANS)
    assert "its video has `start_frame`" in prepared.reasons["line 1"]


def test_easyr1_cannot_take_a_clip(prepare):
    prepared = prepare(records(JUMP | {"video_start": 40}, JUMP), *SPANS, "--trainer", "easyr1")
    assert "EasyR1 reads only whole files" in prepared.reasons["line 1"]


def test_the_model_sees_the_clip_s_frames_with_times_from_its_start(prepare):
    write_video(Path("a.mp4"), seconds=8, fps=4)
    rows = [JUMP | {"answer": [0.5, 1], "video_start": start, "video_end": end} for start, end in ((4, 6), (9, 12))]
    prepared = prepare(records(*rows, JUMP | {"video_start": 20, "video_end": 28}), *SPANS, "--fps", "4")
    assert "lasts 8 s" in prepared.reasons["line 2"]
    assert windows(prepared) == [(4, 6), (0, 1e9)]  # The last file was already cut to its window.

    clip, whole = ([{"content": [{"type": "video", **row["videos"][0]}]}] for row in prepared.rows)
    [(frames, metadata)], [(all_frames, _)] = (decode_media(messages, 16, "")[1] for messages in (clip, whole))
    numbers = metadata["frames_indices"]
    assert (numbers[0], numbers[-1], metadata["fps"]) == (0, 8, 4)
    assert frames.equal(all_frames[[16 + number for number in numbers]])
    assert not frames.equal(all_frames[numbers])


def test_a_stored_file_of_format_2_opens_whole(prepare, check):
    """Never write this file again: it stands for those that users have."""
    stored = ROOT / "tests/release/stored_later/prepared_2/clips.parquet"
    assert check(stored, "--skip-media")["ok"]
    again = prepare(stored, *SPANS)
    assert (windows(again), again.truths) == ([(40, 70), (0, 1e9)], ["[[2, 6]]", "[[1, 2]]"])


@pytest.mark.parametrize(("rotation", "corner"), [(0, (0, 0)), (90, (-1, 0)), (-90, (0, -1)), (180, (-1, -1))])
def test_a_video_is_measured_and_read_as_a_player_shows_it(tmp_path, rotation, corner):
    """The tag turns it counterclockwise, so 90 takes the stored top left corner to the bottom left."""
    stored, _, _ = read_video({"video": str(write_video(tmp_path / "plain.mp4", width=96))})
    path = str(write_video(tmp_path / "phone.mp4", width=96, rotation=rotation))
    frames, _, _ = read_video({"video": path})
    shape = measure(locate(path, is_video=True))
    assert frames.shape[2:] == (shape.height, shape.width) == ((96, 64) if rotation % 180 else (64, 96))
    assert frames[:, :, corner[0], corner[1]].equal(stored[:, :, 0, 0])
