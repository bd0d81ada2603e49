"""Reads a record's question, options, annotation and media, under any of the names that the manual lists for them."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from orarl.errors import OraRLError, excerpt
from orarl.samples.dialogues import SYSTEM, Turn, find_questions, find_reply, lists_turns, read_turns
from orarl.samples.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Media, MediaFinder, embed, locate
from orarl.samples.records import Values, as_list
from orarl.samples.stated_fields import list_fields
from orarl.tasks.annotations import is_placeholder
from orarl.tasks.beside_question import CHOICE_TASKS
from orarl.tasks.choices import LETTERS, find_options, split_label
from orarl.tasks.numbers import read_number, write_number
from orarl.tasks.registry import find_family

_LETTER_COLUMNS = list(LETTERS.lower())
_NAMED_COLUMNS = [f"option_{letter}" for letter in _LETTER_COLUMNS]
OPTION_FIELDS = ("options", "choices", *_LETTER_COLUMNS, *_NAMED_COLUMNS)
_LISTS_NONE = re.compile(r"\[\s*\]|nan|none|null", re.IGNORECASE)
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


def _read_options(values: Values, task: str | None) -> list[str]:
    """Return the options without their letters: ["A. up", "B) down"] gives ["up", "down"]."""
    listed = values.get("options", values.get("choices"))
    given = [] if listed is None or (isinstance(listed, str) and _LISTS_NONE.fullmatch(listed)) else as_list(listed)
    if not given and "option_a" in values:
        given = _read_columns(values, _NAMED_COLUMNS)
    if not given and "a" in values and "b" in values and find_family(task, values) in (None, *CHOICE_TASKS):
        given = _read_columns(values, _LETTER_COLUMNS)  # In other tasks, such as a sum, `a` and `b` are no options.
    if not given:
        return []
    options = _split(given[0]) if len(given) == 1 else list(given)
    while options and _is_empty(options[-1]):  # Tables fill the rows that have fewer options.
        options.pop()
    if not 2 <= len(options) <= len(LETTERS):
        raise OraRLError(f"`options` must list 2 to {len(LETTERS)} options, not {excerpt(listed or given)}")
    options = list(map(_as_text, options))
    letters, texts = zip(*(split_label(option, LETTERS) for option in options), strict=True)
    has_letters = "".join(map(str, letters)) == LETTERS[: len(options)] and min(map(len, options)) > 1
    return list(texts) if has_letters else options


def _list_options(question: str, options: Sequence[str]) -> str:
    """Return the question with its options below it, unless it lists them already."""
    lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)]
    return question if all(line in question for line in lines) else "\n".join([question, *lines])


def _read_columns(values: Values, columns: Sequence[str]) -> list[Any]:
    last = max(place for place, name in enumerate(columns) if name in values and (place < 9 or columns[8] in values))
    return [values.get(column, "") for column in columns[: last + 1]]


def _split(options: Any) -> list[str]:
    """Split options that are given as an object by letter, or as text with one on each line or all on one."""
    if isinstance(options, dict):
        if isinstance(options.get("text"), list):  # as in ARC's {"text": ["up", "down"], "label": ["A", "B"]}
            options = dict(zip(map(str, options.get("label", LETTERS)), options["text"], strict=False))
        last = max((letter for letter, text in options.items() if not _is_empty(text)), default="")
        return [f"{letter}. {_as_text(text)}" for letter, text in sorted(options.items()) if letter <= last]
    lines = [line.strip() for line in str(options).splitlines() if line.strip()]
    is_one_line = len(lines) == 1 and split_label(lines[0])[0] == "A"
    return [option.rstrip(",;") for option in find_options(lines[0])] if is_one_line else lines


def _is_empty(option: Any) -> bool:
    return option is None or option != option


def _as_text(option: Any) -> str:
    if isinstance(option, dict) and "text" in option:
        option = f"{option['label']}. {option['text']}" if "label" in option else option["text"]
    if _is_empty(option) or isinstance(option, dict):
        raise OraRLError(f"its option {excerpt(option)} is not text")
    return write_number(option) if isinstance(option, float) else str(option).strip()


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
    if options := _read_options(values, task):
        if QUESTION_NUMBER in values:
            raise OraRLError("it has one list of options for several questions")
        text = text if shows_options else _list_options(text, options)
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
    if images or videos or not (kind := _find_kind_of_path(values)):
        return images, videos
    return (as_list(values[ANY_MEDIA]), []) if kind == "image" else ([], as_list(values[ANY_MEDIA]))


def _find_kind_of_path(values: Values) -> str | None:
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
