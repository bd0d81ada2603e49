"""Writes a sample's messages, with one instruction, and the entries of its media."""

from collections.abc import Sequence
from typing import Any

from orarl.errors import OraRLError
from orarl.samples.dialogues import SYSTEM, USER
from orarl.samples.media import CLIP_MARK, END, MARKER, START, WHOLE_VIDEO, Clip
from orarl.samples.record_fields import Question
from orarl.samples.records import LeftOut
from orarl.tasks import answer_formats, text
from orarl.tasks.numbers import read_optional
from orarl.tasks.task import Task
from orarl.toolkit.prepare.sources import MIN_PIXELS, Source

DEFAULT_FPS = 2.0


def choose_instruction(task: Task, annotation: Any, question: Question, source: Source) -> tuple[str, str | None]:
    """Return the instruction to add, and the format of answer if the prompt asks for another than the task's own."""
    usual, stated = task.instruction(annotation) if source.instruction is None else "", source.answer_format
    if task.store is None:  # A user's task or reward function has its own format.
        return usual or source.instruction or "", None
    asked = answer_formats.find_asked(f"{question.system or ''}\n{question.text}\n{source.instruction or ''}")
    own = answer_formats.find_own(task.instruction(annotation))
    has_syntax = task.coordinates is not None or task.last_second(annotation) is not None  # The usual text shows it.
    if stated is None and (asked == answer_formats.UNKNOWN or (has_syntax and asked not in (None, own))):
        fix = "State it, as in --answer-format '{answer}', or choose the prompt's text with --template"
        raise LeftOut("own_instruction", f"its prompt asks for a format of answer that the task does not know. {fix}")
    lists_labels = task is text.LABEL and asked in (own, answer_formats.UNKNOWN)  # Spam may read as an instruction.
    if asked is not None and not (lists_labels or (has_syntax and asked == (stated or own))):
        usual = ""
    chosen = None if (stated or asked) == own else stated or asked
    return source.instruction or (answer_formats.ask_for(chosen, usual) if chosen and usual else usual), chosen


def write_messages(question: Question, instruction: str) -> list[dict[str, str]]:
    """Return the messages, with one marker for each image and video. Without any markers, the media come first."""
    messages = [{"role": turn.role, "content": turn.text} for turn in question.history]
    messages.append({"role": USER, "content": f"{question.text}\n{instruction}" if instruction else question.text})
    wanted = ["video" if item.is_video else "image" for item in question.media]
    found = MARKER.findall(question.whole_text) if wanted else []
    if wanted and not found:
        first = next(message for message in messages if message["role"] == USER)
        first["content"] = "".join(f"<{kind}>" for kind in wanted) + f"\n{first['content']}"
    elif wanted and (sorted(found) != wanted or MARKER.search(question.system or "")):
        counts = f"{len(question.images)} image(s) and {len(question.videos)} video(s)"
        raise OraRLError(f"its markers, {' '.join(f'<{kind}>' for kind in found)}, do not match its {counts}")
    return messages if question.system is None else [{"role": SYSTEM, "content": question.system}, *messages]


def write_images(question: Question, pixels: int) -> Sequence[dict[str, Any]]:
    return [{"image": item.path, "min_pixels": MIN_PIXELS, "max_pixels": pixels} for item in question.images]


def write_videos(question: Question, clips: Sequence[Clip], source: Source) -> Sequence[dict[str, Any]]:
    frames = {"max_frames": source.max_frames, "min_pixels": MIN_PIXELS, "max_pixels": source.frame_pixels}
    return [
        {"video": item.path, "fps": source.fps or read_optional(entry.get("fps")) or DEFAULT_FPS, **frames}
        | {START: clip.start, END: clip.end, CLIP_MARK: clip != WHOLE_VIDEO}
        for item, entry, clip in zip(question.videos, question.video_entries, clips, strict=True)
    ]
