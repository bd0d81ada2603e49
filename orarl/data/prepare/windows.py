"""Finds the clips that a record's videos show, and counts its annotation's times from the clip's start."""

from typing import Any

from orarl.data.clips import WHOLE_VIDEO, Clip, read_clip, read_entry
from orarl.data.record_fields import Question
from orarl.data.records import LeftOut, Values
from orarl.data.schema import LATE_BY
from orarl.errors import NeedsSetting, OraRLError
from orarl.tasks import temporal_grounding
from orarl.tasks.task import Task

_SAY_TIMES = "Say where its times count from: --clip-times clip or video."
_SAME_LENGTH = 2.0  # seconds by which a file that was cut may differ from its window


def find_clips(values: Values, question: Question) -> list[Clip]:
    """Return each video's window, which its entry or the record gives."""
    clips = [read_entry(entry) for entry in question.video_entries]
    if (clip := read_clip(values)) == WHOLE_VIDEO:
        return clips
    if len(clips) > 1 or clips[0] not in (WHOLE_VIDEO, clip):
        raise OraRLError(f"its window, {clip}, cannot be that of each of its videos")
    return [clip]


def count_from_start(task: Task, annotation: Any, clip: Clip, times: str | None) -> Any:
    """Return the annotation with times from the clip's start. `times` is the setting `clip_times`."""
    last = task.last_second(annotation)
    if last is None or clip.start == 0 or times == "clip":
        return annotation
    if times is None:
        first = min(start for start, _ in annotation) if task is temporal_grounding.TASK else last
        fits_video = clip.start - LATE_BY <= first and last <= clip.end + LATE_BY
        if fits_video and last > clip.end - clip.start + LATE_BY:
            raise NeedsSetting(
                f"its clip runs {clip} of the video, and its annotation reaches {last:g} s. {_SAY_TIMES}"
            )
        return annotation
    if task is not temporal_grounding.TASK:
        raise NeedsSetting("--clip-times video moves only the spans of temporal grounding. Count others from the clip.")
    if (first := min(start for start, _ in annotation)) < clip.start - LATE_BY:
        raise OraRLError(f"its span starts at {first:g} s, before its clip does at {clip.start:g} s")
    return [tuple(max(round(time - clip.start, 6), 0.0) for time in span) for span in annotation]


def fit_to_file(clip: Clip, seconds: float | None) -> Clip:
    """Return the window, or the whole video if its file holds only the window. Raise if the file lacks the window."""
    if clip == WHOLE_VIDEO or seconds is None:
        return clip
    if clip.seconds is not None and abs(seconds - clip.seconds) <= _SAME_LENGTH < clip.end - seconds:
        return WHOLE_VIDEO
    if clip.start >= seconds - LATE_BY:
        raise OraRLError(f"its clip starts at {clip.start:g} s, and its video lasts {seconds:g} s")
    return clip if clip.end <= seconds + LATE_BY else Clip(clip.start, round(seconds, 6))


def fit_to_clip(task: Task, annotation: Any, seconds: float | None, late_spans: str) -> tuple[Any, str]:
    """Return the annotation, and a clause if it ran past the clip. In 3 s, [(2, 9), (5, 6)] is trimmed to [(2, 3)]."""
    if seconds is None or (last := task.last_second(annotation)) is None or last <= seconds + LATE_BY:
        return annotation, ""
    problem = f"it reaches {last:g} s, in a clip of {seconds:g} s"
    if late_spans == "keep":
        return annotation, problem
    if late_spans == "trim" and task is temporal_grounding.TASK:
        spans = [(start, min(end, round(seconds, 2))) for start, end in annotation if start < seconds]
        if spans:
            return [(min(span), max(span)) for span in spans], problem
    raise LeftOut("late_span", problem)
