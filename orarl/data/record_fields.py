"""Reads a record's question, annotation and media, under any of the names that the manual lists for them."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from orarl.data.dialogues import SYSTEM, Turn, find_questions, find_reply, lists_turns, read_turns
from orarl.data.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Media, MediaFinder, embed, locate
from orarl.data.options import list_options, read_options
from orarl.data.records import Values, as_list
from orarl.data.stated_fields import list_fields
from orarl.errors import OraRLError, excerpt
from orarl.tasks.numbers import read_number
from orarl.tasks.placeholders import is_placeholder

DIALOGUE_FIELDS = ("messages", "conversations", "conversation")
QUESTION_FIELDS = ("problem", "question", "prompt", "query", *DIALOGUE_FIELDS)
BODY_FIELDS = ("body", "context", "passage")  # text that comes before the question
FINAL_FIELDS = ("answer", "ground_truth", "oracle_label", "oracle_labels", "final_answer", "expected_answer")
ANSWER_FIELDS = (*FINAL_FIELDS, "solution")
IMAGE_FIELDS, VIDEO_FIELDS = ("images", "image", "image_path"), ("videos", "video", "video_path")
ANY_MEDIA = "path"  # `data_type`, or else the suffix, says whether it is an image or a video.
QUESTION_NUMBER = "orarl_question"  # We add this field to a dialogue's records, to say which question each asks.

PARTS_OF_A_QUESTION = ("hint", "table", "input", "instruction", "subtitle", "subtitles", "history", "system_prompt")
MORE_MEDIA = re.compile(r"(?:image|video|audio)_?[0-9]+|audios?")
ANSWER_COLUMNS = ("start", "end"), ("start_time", "end_time"), ("x1", "y1", "x2", "y2"), ("x", "y", "w", "h")


class Question(NamedTuple):
    text: str  # with its options, and any markers that the record had
    system: str | None
    options: list[str]  # without their letters
    images: list[Media]
    videos: list[Media]
    video_entries: list[dict[str, Any]]  # what the record says beside each video's path
    history: list[Turn]  # the turns between the system's and the question
    reply: Turn | None  # the assistant's turn after the question

    @property
    def media(self) -> list[Media]:
        return self.images + self.videos

    @property
    def texts(self) -> list[str]:
        return [*(turn.text for turn in self.history), self.text]

    @property
    def whole_text(self) -> str:
        return "\n".join(self.texts) if self.history else self.text


def read_question(values: Values, finder: MediaFinder, task: str | None, shows_options: bool) -> Question:
    """`shows_options` says that the user's template lists the options."""
    name = first_of(values, QUESTION_FIELDS)
    if name is None:
        raise OraRLError(f"it has no question. {list_fields(values)}; --field question=NAME or --template names one")
    text, system, history, reply = values[name], values.get("system"), [], None
    images, videos = _read_entries(values)
    if is_dialogue(name, text):
        turns = read_turns(text, values.get("objects"))
        if not (questions := find_questions(turns)):
            raise OraRLError(f"its `{name}` holds no question: {excerpt(text)}")
        place = questions[values.get(QUESTION_NUMBER, 0) - 1]
        text, reply = turns[place].text, find_reply(turns, place)
        system, history = (turns[0].text, turns[1:place]) if turns[0].role == SYSTEM else (system, turns[:place])
        images, videos = _shown_by(place, turns, "image", images), _shown_by(place, turns, "video", videos)
    if not (text := text.strip() if isinstance(text, str) else ""):
        raise OraRLError(f"its `{name}` holds no question: {excerpt(values[name])}")
    if not values.keys().isdisjoint(BODY_FIELDS):
        bodies = [_read_text(values, body) for body in BODY_FIELDS if body in values]
        is_new = [body and not (is_placeholder(body) or (" " in body and body in text)) for body in bodies]
        text = "\n".join([*itertools.compress(bodies, is_new), text])
    if "objects" in values and ("<ref-object>" in text or "<bbox>" in text):
        raise OraRLError("its `objects` fill only the placeholders of a dialogue, and its question is plain text")
    if options := read_options(values, task):
        if QUESTION_NUMBER in values:
            raise OraRLError("it has one list of options for several questions")
        text = text if shows_options else list_options(text, options)
    return Question(
        text,
        system if system is None or isinstance(system, str) else _read_text(values, "system"),
        options,
        [_find_media(entry, False, finder) for entry in images],
        [_find_media(entry, True, finder) for entry in videos],
        [entry if isinstance(entry, dict) else {} for entry in videos],
        history,
        reply,
    )


def is_dialogue(name: str, value: Any) -> bool:
    return name in DIALOGUE_FIELDS or lists_turns(value)


def find_annotation_fields(names: Collection[str], has_reply: bool) -> Sequence[str]:
    """Return the fields that hold the annotation. There are none if the assistant's reply does, or if nothing does."""
    if name := first_of(names, ANSWER_FIELDS):
        return (name,)
    found = (columns for columns in ANSWER_COLUMNS if all(column in names for column in columns))
    return () if has_reply else next(found, ())


def read_annotation_fields(values: Values, fields: Sequence[str], question: Question, has_sizes: bool) -> Any:
    """Return the annotation as the record spells it. `has_sizes` says that the caller takes boxes as x, y, w, h."""
    if len(fields) == 1:
        return values[fields[0]]
    if "w" in fields:
        x, y, width, height = (read_number(values[column]) for column in fields)
        return [x, y, width, height] if has_sizes else [x, y, x + width, y + height]
    return [values[column] for column in fields] if question.reply is None else question.reply.text


def first_of(names: Collection[str], synonyms: Sequence[str]) -> str | None:
    return next(filter(names.__contains__, synonyms), None)


def _read_text(values: Values, name: str) -> str:
    """Return a field's text. A list of paragraphs gives one on each line."""
    parts = values[name] if isinstance(values[name], list) else [values[name]]
    if not all(isinstance(part, str) for part in parts):
        raise OraRLError(f"its `{name}` is not text: {excerpt(values[name])}. --ignore {name} leaves that column out")
    return "\n".join(parts).strip()


def _read_entries(values: Values) -> tuple[list[Any], list[Any]]:
    """Return the entries of the images and those of the videos."""
    images, videos = _entries(values, IMAGE_FIELDS), _entries(values, VIDEO_FIELDS)
    if images or videos or not (kind := find_kind_of_path(values)):
        return images, videos
    return (as_list(values[ANY_MEDIA]), []) if kind == "image" else ([], as_list(values[ANY_MEDIA]))


def find_kind_of_path(values: Values) -> str | None:
    """Return whether the field `path` names an `image` or a `video`, or None if it is absent or names neither."""
    if ANY_MEDIA not in values:
        return None
    if (kind := str(values.get("data_type")).strip().lower()) in ("image", "video"):
        return kind
    path = str(values[ANY_MEDIA]).strip().lower()
    return "image" if path.endswith(IMAGE_SUFFIXES) else "video" if path.endswith(VIDEO_SUFFIXES) else None


def _entries(values: Values, names: Sequence[str]) -> list[Any]:
    return next(filter(None, (as_list(values[name]) for name in names if name in values)), [])


def _shown_by(question: int, turns: list[Turn], kind: str, entries: list[Any]) -> list[Any]:
    """Return the dialogue's images or videos without those whose markers come after the question."""
    entries = entries or [part for turn in turns for part in turn.media if part["type"] == kind]
    later = sum(turn.text.count(f"<{kind}>") for turn in turns[question + 1 :])
    return entries[: max(len(entries) - later, 0)]


def _find_media(entry: Any, is_video: bool, finder: MediaFinder) -> Media:
    name = entry
    if isinstance(entry, dict):
        if isinstance(entry.get("bytes"), bytes) and not is_video:
            return locate(embed(entry["bytes"]), is_video)
        name = entry.get("path") or entry.get("video") or entry.get("image")
    name = str(name).strip() if isinstance(name, str | int) else ""
    if not name:
        raise OraRLError(f"{excerpt(entry)} is not the path of {'a video' if is_video else 'an image'}")
    return locate(name, is_video) if name.startswith("data:") else finder.find(name, is_video)
