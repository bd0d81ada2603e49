"""Reads public data sets, as their authors lay them out, into the fields that `orarl.samples.record_fields` knows."""

import itertools
import json
import pickle
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from orarl.errors import OraRLError, excerpt, suggest
from orarl.samples.media import IMAGE_SUFFIXES, MARKER, locate, measure
from orarl.samples.readers import (
    PROGRESS_BAR,
    find_suffix,
    open_text,
    read_data_set,
    read_json,
    read_lines,
    read_records,
)
from orarl.samples.record_fields import BODY_FIELDS, PARTS_OF_A_QUESTION
from orarl.samples.records import Record, Values, as_list, field_name
from orarl.tasks.geometry import from_pixels
from orarl.toolkit.prepare.sources import Source

_NOT_IN_A_PROMPT = (*BODY_FIELDS, "system", *PARTS_OF_A_QUESTION)
_INSTANCES = "instances.json"
_COCO_FIELDS = ("images", "annotations", "id", "bbox", "file_name", "width", "height")
_BOXES, _ABSENCE = "groundtruth.txt", "absence.label"  # the files of a sequence in GOT-10k
_FRAMES_PER_SECOND, _SECONDS = 10, 32
_BY_SUFFIX = {".txt": "charades", ".p": "refcoco", ".pkl": "refcoco", ".pickle": "refcoco"}
_RECORDS_READ = 10  # to detect a layout


def read_table(source: Source, columns: Collection[str]) -> Iterator[Record]:
    """Yield the records, also where JSON wraps them in one object, as in {"version": 1, "data": [...]}."""
    is_file = source.input.is_file()
    for record in read_records(source.input, columns) if is_file else read_data_set(source.input, source.subset):
        wrapped = []
        if record.line == 1 and isinstance(record.value, dict) and not set(map(field_name, record.value)) & {*columns}:
            wrapped = [name for name, value in record.value.items() if _lists_objects(value)]
        if len(wrapped) == 1:
            for number, item in enumerate(record.value[wrapped[0]], 1):
                yield Record(1, f"item {number} of `{wrapped[0]}`", item)
        else:
            yield record


def _video_r1(values: Values) -> Values:
    """Give each kind of question the task that scores as Video-R1 does: a count exactly, an estimate by its error."""
    task = {"numerical": "math", "regression": "spatial_intelligence"}.get(str(values.get("problem_type")).lower())
    return _present(task=task) | values


def _next_qa(values: Values) -> Values:
    return values | {"options": [f"{letter}. {values.get(f'a{n}', '')}" for n, letter in enumerate("ABCDE")]}


def _verl(values: Values) -> Values:
    extra_info, reward_model = values.get("extra_info") or {}, values.get("reward_model")
    if not (isinstance(extra_info, dict) and isinstance(reward_model, dict)):
        raise OraRLError("its `reward_model` or its `extra_info` is not an object")
    source, question = values.get("data_source"), extra_info.get("question")
    if question is not None:  # Unlike the prompt, it lacks the instruction of another reward function.
        *earlier, last = as_list(values.get("prompt")) or [None]
        prompt = str(last.get("content") if isinstance(last, dict) else "")
        before = prompt[: max(prompt.find(str(question)), 0)]  # Any text before the question belongs to it.
        content = f"{before}{question}" if MARKER.sub("", before).strip() else question
        question = [*earlier, {"role": "user", "content": content}]
    renamed = _present(
        problem=question,
        answer=reward_model.get("ground_truth"),
        solution=extra_info.get("solution") or extra_info.get("answer"),
        task="math" if source == "openai/gsm8k" else source,
    )
    # The prompt is whole, so no field of `extra_info` may add to it.
    extras = {f"extra_info.{name}" if name in _NOT_IN_A_PROMPT else name: value for name, value in extra_info.items()}
    return _present(**extras) | values | renamed


def _present(**fields: Any) -> Values:
    return {name: value for name, value in fields.items() if value is not None}


def _lists_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_activitynet(value: Any) -> bool:
    first = next(iter(value.values()), None) if isinstance(value, dict) else None
    return isinstance(first, dict) and "sentences" in first


def _read_activitynet(source: Source) -> Iterator[Record]:
    for line, place, videos, _ in read_json(source.input):
        if not _is_activitynet(videos):
            raise OraRLError(f"{source.input}, {place} does not map video ids to `timestamps` and `sentences`.")
        for video, entry in videos.items():
            match entry:
                case {"timestamps": [*spans], "sentences": [*sentences]} if len(spans) == len(sentences):
                    for number, (span, sentence) in enumerate(zip(spans, sentences, strict=True), 1):
                        values = {"video": video, "question": sentence, "answer": span}
                        values["video_second"] = entry.get("duration")
                        yield Record(line, f"video {video}, sentence {number}", values)
                case _:
                    yield Record(line, f"video {video}", None, "its `timestamps` and `sentences` do not pair up")


def _read_charades(source: Source) -> Iterator[Record]:
    for number, line in enumerate(read_lines(source.input), 1):
        head, mark, sentence = line.lstrip("\ufeff").partition("##")  # Files joined with `cat` keep their marks.
        words, place = head.split(), f"line {number}"
        if mark and len(words) == 3:
            yield Record(number, place, {"video": words[0], "answer": words[1:], "question": sentence})
        elif line.strip():
            yield Record(number, place, None, f"{excerpt(line.strip())} is not `VIDEO start end##sentence`")


def _find_sequences(folder: Path) -> list[Path]:
    return sorted(path.parent for pattern in (_BOXES, f"*/{_BOXES}") for path in folder.glob(pattern))


def _read_got10k(source: Source) -> Iterator[Record]:
    """Read a folder for each sequence, with its frames, a pixel box for each and, optionally, `absence.label`.

    A prompt holds each second's frame as an image, because a Parquet column cannot mix lists of frames with files.
    """
    folders = _find_sequences(source.input)
    for number, folder in enumerate(tqdm(folders, source.input.name, **PROGRESS_BAR), 1):
        try:
            yield Record(number, f"sequence {folder.name}", _read_sequence(folder))
        except OraRLError as error:
            yield Record(number, f"sequence {folder.name}", None, str(error).rstrip("."))


def _read_sequence(folder: Path) -> Values:
    frames = [path.absolute() for path in folder.glob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES]
    frames.sort(key=lambda path: (len(path.name), path.name))
    boxes = [re.split(r"[,;\s]+", line) for line in _filled_lines(folder / _BOXES)]
    absent = _filled_lines(folder / _ABSENCE) if (folder / _ABSENCE).exists() else ["0"] * len(boxes)
    if not frames or len(boxes) not in (1, len(frames)) or len(absent) != len(boxes):  # The test set has one box.
        raise OraRLError(f"it has {len(frames)} frames, {len(boxes)} boxes and {len(absent)} absence labels")
    width, height, _ = measure(locate(str(frames[0]), is_video=False))
    shown = range(0, len(frames), _FRAMES_PER_SECOND)[: _SECONDS + 1]  # the frame of each second
    track = {
        second: from_pixels(boxes[frame], width, height)
        for second, frame in enumerate(shown)
        if 0 < frame < len(boxes) and absent[frame] == "0"
    }
    lines = [f"Second {second}: <image>" for second in range(len(shown))]
    return {
        "question": "\n".join([*lines, f"At second 0 the object is at {from_pixels(boxes[0], width, height)}."]),
        "images": [str(frames[frame]) for frame in shown],
        "answer": {"boxes": track},
        "problem_id": folder.name,
    }


def _filled_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_lines(path) if line.strip()]


class _DataOnly(pickle.Unpickler):
    """Refuses every class and function, which are the only way for a pickle to run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and orarl runs no code from a pickle")


def _read_refcoco(source: Source) -> Iterator[Record]:
    references = _read_references(source.input)
    images, annotations = _read_instances(source.input.with_name(_INSTANCES))
    for number, reference in enumerate(references, 1):
        try:
            image, box = images[reference["image_id"]], annotations[reference["ann_id"]]["bbox"]
            values = {"image": image["file_name"], "split": reference.get("split"), "problem_id": reference["ann_id"]}
            values["answer"] = from_pixels(box, image["width"], image["height"])
            sentences = [sentence.get("sent") or sentence["raw"] for sentence in reference["sentences"]]
        except (LookupError, AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
            yield Record(number, f"reference {number}", None, f"it does not match {_INSTANCES}: {error!r}")
            continue
        for place, sentence in enumerate(sentences, 1):
            yield Record(number, f"reference {number}, sentence {place}", values | {"question": sentence})


def _read_references(path: Path) -> list[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            references = _DataOnly(file, encoding="utf-8", errors="replace").load()  # Python 2 wrote them.
    except Exception as error:  # A broken pickle raises many kinds of error.
        raise OraRLError(f"Cannot read {path}: {error}.") from None
    if not (isinstance(references, list) and all(isinstance(reference, dict) for reference in references)):
        raise OraRLError(f"{path} does not hold RefCOCO's list of references.")
    return references


def _read_instances(path: Path) -> list[dict[Any, dict[str, Any]]]:
    """Return images and annotations by id. The polygons, which would fill the memory, are dropped as they are read."""
    with open_text(path) as file:
        content = file.read()
    try:
        coco = json.loads(content, object_hook=lambda item: {key: item[key] for key in _COCO_FIELDS if key in item})
        return [{item["id"]: item for item in coco[part]} for part in ("images", "annotations")]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise OraRLError(f"{path} does not hold COCO's `images` and `annotations`: {error}") from None


class Layout(NamedTuple):
    task: str | None = None
    read: Callable[[Source], Iterator[Record]] | None = None  # None stands for a table of records.
    columns: tuple[str, ...] = ()  # by which a table is recognised
    fields: Mapping[str, str] = {}  # as the user would state them with --field
    convert: Callable[[Values], Values] = dict  # adds what `fields` cannot; a ValueError leaves the record out
    also_reads: tuple[str, ...] = ()  # the other columns that `convert` reads
    option_numbers: str | None = None
    has_other_tasks: bool = False  # It mixes in tasks that we lack, whose records are left out.
    media_by_id: bool = True  # A record names its media by an id, whose file may lie in any folder under the root.
    has_frames: bool = False  # Its images are the frames of a video.


_LENGTH_AND_ID = {"video_second": "duration", "problem_id": "qid"}
_WINDOW = {"video_start": "start", "video_end": "end"}
LAYOUTS = {
    "records": Layout(media_by_id=False),
    "activitynet": Layout("temporal_grounding", _read_activitynet),
    "charades": Layout("temporal_grounding", _read_charades),
    "got10k": Layout("tracking", _read_got10k, media_by_id=False, has_frames=True),
    "gsm8k": Layout("math", media_by_id=False),
    "nextqa": Layout(
        "video_qa",
        columns=("video", "question", "a0", "a1"),
        fields={"problem_id": "qid"},
        convert=_next_qa,
        also_reads=("a2", "a3", "a4"),
        option_numbers="from-0",
    ),
    "qvhighlights": Layout(
        "temporal_grounding",
        columns=("qid", "query", "vid"),
        fields={"video": "vid", "answer": "relevant_windows", **_LENGTH_AND_ID},
    ),
    "refcoco": Layout("spatial_grounding", _read_refcoco),
    "timer1": Layout(
        "temporal_grounding",
        columns=("video", "sentence", "timestamp"),
        fields={"question": "sentence", "answer": "timestamp", **_LENGTH_AND_ID},
    ),
    "tvgbench": Layout(
        "temporal_grounding", columns=("path", "duration", "start", "end", "answer"), fields=_WINDOW, media_by_id=False
    ),
    "verl": Layout(
        convert=_verl,
        columns=("prompt", "reward_model"),
        also_reads=("data_source", "extra_info", "question", "index", "origin"),
        media_by_id=False,
    ),
    "videor1": Layout(
        convert=_video_r1,
        columns=("problem", "problem_type", "data_type", "path"),
        has_other_tasks=True,
        media_by_id=False,
    ),
    "vsibench": Layout(
        "spatial_intelligence",
        columns=("dataset", "scene_name", "question_type"),
        fields={"video": "{{dataset}}/{{scene_name}}", "problem_id": "id"},
    ),
}


def detect_layout(source: Source, header: Collection[str]) -> str:
    if source.layout is not None:
        if source.layout not in LAYOUTS:
            raise OraRLError(f"No layout is named {source.layout!r}. {suggest(str(source.layout), LAYOUTS)}")
        return source.layout
    if _find_sequences(source.input):
        return "got10k"
    if name := _BY_SUFFIX.get(find_suffix(source.input)):
        return name
    objects = (record.value for record in read_table(source, header) if isinstance(record.value, dict))
    for fields in itertools.islice(objects, _RECORDS_READ):
        if _is_activitynet(fields):
            return "activitynet"
        values = {field_name(name): value for name, value in fields.items()}
        for name, layout in LAYOUTS.items():
            if layout.columns and values.keys() >= set(layout.columns):
                return name
        if "question" in values and "####" in str(values.get("answer")):
            return "gsm8k"
    return "records"
