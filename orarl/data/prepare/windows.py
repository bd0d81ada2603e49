"""Finds the clips that a record's videos show, and counts its annotation's times from the clip's start."""

from collections.abc import Sequence
from typing import Any

from orarl.data.clips import WHOLE_VIDEO, Clip, may_be_any_span, read_clip, read_entry
from orarl.data.prepare.annotations import measure_once
from orarl.data.record_fields import Question
from orarl.data.records import Values
from orarl.data.schema import LATE_BY
from orarl.errors import NeedsSetting, OraRLError
from orarl.tasks import spatial_temporal_grounding, temporal_grounding
from orarl.tasks.geometry import Span, span_iou
from orarl.tasks.numbers import read_optional, read_seconds
from orarl.tasks.task import Task

_SAY_TIMES = "Say where its times count from: --clip-times clip or video."
_SAME_LENGTH = 2.0  # seconds by which a file that was cut may differ from its window


def find_clips(values: Values, fields: Sequence[str], question: Question, task: Task, annotation: Any) -> list[Clip]:
    """Return each video's window. `fields` are the two in which the record itself may give one."""
    clips = [read_entry(entry) for entry in question.video_entries]
    if may_be_any_span(fields):
        start, end = fields
        ends, spans = (read_seconds(values[start]), read_seconds(values[end])), _list_spans(task, annotation)
        if not _has_its_length(Clip(*ends), values):
            if any(_are_close(ends, span) for span in spans):  # The fields repeat the annotation.
                return clips
            if not spans or any(span_iou(ends, span) >= 0.5 for span in spans):
                raise NeedsSetting(
                    f"its `{start}` and `{end}` may be the window that the model should see. If so, add --field "
                    f"video_start={start} --field video_end={end}, and if not, --ignore {start} --ignore {end}."
                )
    if (clip := read_clip(values, fields)) == WHOLE_VIDEO:
        return clips
    if len(clips) > 1 or clips[0] not in (WHOLE_VIDEO, clip):
        raise OraRLError(f"its `{fields[0]}` and `{fields[1]}` cannot be the window of each of its videos")
    return [clip]


def count_from_start(
    task: Task, annotation: Any, clip: Clip, values: Values, fields: Sequence[str], times: str | None
) -> Any:
    """Return the annotation with times from the clip's start. `times` is the setting `clip_times`."""
    last = task.last_second(annotation)
    if last is None or clip.start == 0 or times == "clip":
        return annotation
    if times is None:
        first = min(start for start, _ in annotation) if task is temporal_grounding.TASK else last
        fits_video = clip.start - LATE_BY <= first and last <= clip.end + LATE_BY
        fits_clip = last <= clip.end - clip.start + LATE_BY
        is_vague = may_be_any_span(fields) and not _has_its_length(clip, values)
        if fits_video and (not fits_clip or is_vague):
            raise NeedsSetting(
                f"its clip runs from {clip.start:g} s to {clip.end:g} s of the video, and its annotation reaches "
                f"{last:g} s. {_SAY_TIMES}"
            )
        return annotation
    if task is not temporal_grounding.TASK:
        raise NeedsSetting("--clip-times video moves only the spans of temporal grounding. Count others from the clip.")
    if (first := min(start for start, _ in annotation)) < clip.start - LATE_BY:
        raise OraRLError(f"its span starts at {first:g} s, before its clip does at {clip.start:g} s")
    return [tuple(max(round(time - clip.start, 6), 0.0) for time in span) for span in annotation]


def fit_to_file(clip: Clip, question: Question, number: int) -> Clip:
    """Return the window, or the whole video if its file holds only the window. Raise if the file lacks the window."""
    video = question.videos[number]
    if clip == WHOLE_VIDEO or video.is_missing or (seconds := measure_once(video).seconds) is None:
        return clip
    if clip.seconds is not None and abs(seconds - clip.seconds) <= _SAME_LENGTH < clip.end - seconds:
        return WHOLE_VIDEO
    if clip.start >= seconds - LATE_BY:
        raise OraRLError(f"its clip starts at {clip.start:g} s, and {video} lasts {seconds:g} s")
    return clip if clip.end <= seconds + LATE_BY else Clip(clip.start, round(seconds, 6))


def _list_spans(task: Task, annotation: Any) -> list[Span]:
    if task is spatial_temporal_grounding.TASK:
        return [annotation.span]
    return annotation if task is temporal_grounding.TASK else []


def _has_its_length(clip: Clip, values: Values) -> bool:
    """Return whether the record's duration is the clip's, which shows that the record describes the clip."""
    duration = read_optional(values.get("video_second", values.get("duration")))
    return duration is not None and abs(duration - (clip.end - clip.start)) <= LATE_BY


def _are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(abs(one - other) <= LATE_BY for one, other in zip(first, second, strict=True))
