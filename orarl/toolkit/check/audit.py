"""Finds the faults of a verl or EasyR1 data set. A judge, which knows the reward function, checks its oracles."""

import contextlib
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from orarl.errors import OraRLError, excerpt, suggest
from orarl.samples.host_layouts import (
    ANNOTATION,
    ANSWER,
    EASYR1,
    PROBLEM,
    Keys,
    as_sample,
    declares_images,
    has_layout,
    read_prompt,
    why_unreadable,
)
from orarl.samples.media import REMOTE, Clip, Media, Shape, locate, measure, read_entry
from orarl.samples.readers import read_records
from orarl.samples.records import Record, read_object
from orarl.samples.sample import FORMAT_KEY, LATE_BY, Sample, message_text
from orarl.tasks.geometry import SCALE
from orarl.tasks.numbers import read_optional
from orarl.tasks.registry import TASKS, find_family, read_truth
from orarl.toolkit.check.judge import OracleJudge
from orarl.toolkit.overlap import Prompts, identify, is_for_evaluation
from orarl.toolkit.prepare.conversion import Converter
from orarl.toolkit.prepare.sources import ALL_SPLITS, Source
from orarl.toolkit.tally import Tally

REPORT_FORMAT = 1
TRAIN, VALIDATION = "train", "val"
FIXES = {
    "unreadable_row": "Repair the rows, or name their columns with --prompt-key, --image-key and --video-key. For "
    "EasyR1's layout, add --trainer easyr1.",
    "oracle_missing": "Repair the annotations, or put the response in extra_info.oracle.",
    "oracle_too_long": "Raise data.max_response_length, or shorten the oracles: they are never cut.",
    "oracle_below_full_score": "Repair the annotations, or write the oracles as the reward function expects, in "
    "extra_info.oracle or with --oracle-template. If that score is the full one, say so with --full-score.",
    "oracle_above_full_score": "Give the score of a right answer with --full-score, and give the run the function's "
    "range, as in ++algorithm.orarl.reward_range=[0,10].",
    "solution_left_out": "Repair these solutions or remove them. Their samples have only the bare answer.",
    "reward_failed": "Name the run's reward function with --reward, or repair it.",
    "media_missing": "Prepare the data again with the right --media-root. To check the rest, add --skip-media.",
    "media_unreadable": "Fetch or encode these files again, or remove their rows.",
    "span_beyond_clip": "Prepare the data again, without --late-spans keep.",
    "box_outside_image": f"Coordinates run from 0 to {SCALE}. Prepare the data again with --boxes pixels.",
    "duplicate": "Remove the repeats, as orarl data prepare does.",
    "leak": "Prepare the training data with --benchmark and the validation file, or split it with --held-out.",
}
_AT_ONCE, _THREADS = 256, 8

Fault = tuple[str, str]  # a key of FIXES, and the reason
FileOpener = Callable[[Path], Callable[[Record], Any]]  # returns what turns another layout's records into samples


class _Entry(NamedTuple):
    where: str
    sample: Any
    text: str
    media: list[Media]


class Audit:
    def __init__(
        self, judge: OracleJudge, keys: Keys, opens_media: bool, most_examples: int | None, open_file: FileOpener | None
    ) -> None:
        self._judge = judge
        self._keys = keys
        self._opens_media = opens_media
        self._open_file = open_file
        self._faults = Tally(most_examples)
        self._tasks: dict[str, Counter[str]] = defaultdict(Counter)
        self._shapes: dict[str, Shape | OraRLError] = {}  # by identity
        self._validation = Prompts()
        self._remote_media = 0

    def run(self, train: Sequence[Path], validation: Sequence[Path]) -> dict[str, Any]:
        for path in (*train, *validation):
            if not path.name.endswith((".parquet", ".json", ".jsonl")):
                fix = "Run orarl data prepare on it."
                raise OraRLError(f"verl reads .parquet, .json and .jsonl, and not {path}. {fix}")
        for part, paths in ((VALIDATION, validation), (TRAIN, train)):
            seen: dict[bytes, str] = {}
            for entry in itertools.chain.from_iterable(self._read(path, part) for path in paths):
                for kind, reason in self._find_faults(entry, part, seen):
                    self._report(entry.sample, entry.where, kind, reason)
        unchecked = [f"{self._remote_media} media at URLs"] if self._remote_media else []
        if not self._opens_media:
            unchecked.append("the media files (--skip-media), so a missing one is a leak only under the same path")
        if not validation:
            unchecked.append("leaks into validation (give --val)")
        tasks = {
            name: {part: counts.pop(part, 0) for part in (TRAIN, VALIDATION)} | {"faults": dict(sorted(counts.items()))}
            for name, counts in sorted(self._tasks.items())
        }
        faults = {kind: found | {"fix": FIXES[kind]} for kind, found in self._faults.describe().items()}
        return {FORMAT_KEY: REPORT_FORMAT, "ok": not faults, "tasks": tasks, "faults": faults, "unchecked": unchecked}

    def _read(self, path: Path, part: str) -> Iterator[_Entry]:
        """Yield the samples that verl can read. They are read in batches, so that threads can open their media."""
        has_declared_images = declares_images(path)
        read_sample = self._open_file(path) if self._open_file else lambda record: record.value
        records = read_records(path, ())
        batch = list(itertools.islice(records, _AT_ONCE))
        if not batch:
            raise OraRLError(f"{path} has no row.")
        while batch:
            entries = []
            for record in batch:
                where, sample = f"{path}, {record.place}", record.value
                try:
                    if record.error:
                        raise OraRLError(record.error)
                    sample = read_sample(record)
                    entries.append(_Entry(where, sample, *read_prompt(sample, self._keys, has_declared_images)))
                except ValueError as error:
                    self._report(sample, where, "unreadable_row", str(error))
                self._tasks[_task_of(sample)][part] += 1
            if self._opens_media:
                present = (item for entry in entries for item in entry.media if not item.is_missing)
                new = {item.identity: item for item in present if item.identity not in self._shapes}
                with ThreadPoolExecutor(_THREADS) as threads:
                    self._shapes.update(zip(new, threads.map(_measure_or_error, new.values()), strict=True))
            yield from entries
            batch = list(itertools.islice(records, _AT_ONCE))

    def _find_faults(self, entry: _Entry, part: str, seen: dict[bytes, str]) -> Iterator[Fault]:
        where, sample, text, media = entry
        if not all(isinstance(sample.get(column) or {}, dict) for column in ("reward_model", "extra_info")):
            yield "unreadable_row", "its `reward_model` or its `extra_info` is not an object"
            return
        if fault := self._judge.judge(sample, is_trained=part == TRAIN):
            yield fault
        if self._opens_media:
            yield from itertools.islice(self._check_media(media), 1)
        clips = _read_clips(sample.get(self._keys.video))
        yield from self._check_annotation(sample, media, clips)

        if (identity := identify(text, media, _task_of(sample), clips)) in seen:
            yield "duplicate", f"it repeats {seen[identity]}"
        seen.setdefault(identity, where)
        extra, messages = sample.get("extra_info") or {}, sample[self._keys.prompt]
        if part == TRAIN and is_for_evaluation(split := sample.get("split", extra.get("split"))):
            yield "leak", f"its split is {split}"
            return
        wordings = [list(map(message_text, messages))]
        if isinstance(extra.get("question"), str):  # It is the same under any instruction.
            wordings.append([*(message_text(m) for m in messages[:-1] if m["role"] != "system"), extra["question"]])
        for turns in wordings:
            if part == VALIDATION:
                self._validation.add(turns, media, where)
            elif overlap := self._validation.find(turns, media):
                yield "leak", overlap
                return

    def _check_media(self, media: Sequence[Media]) -> Iterator[Fault]:
        for item in media:
            if item.path.startswith(REMOTE):
                self._remote_media += 1
            elif item.is_missing:
                yield "media_missing", f"there is no file {item}"
            elif isinstance(self._shapes[item.identity], OraRLError):
                yield "media_unreadable", str(self._shapes[item.identity])

    def _check_annotation(self, sample: Sample, media: Sequence[Media], clips: Sequence[Clip]) -> Iterator[Fault]:
        extra = sample.get("extra_info") or {}
        task = TASKS.get(find_family(sample.get("data_source"), extra) or "")
        if task is None or not task.needs_media:
            return
        with contextlib.suppress(ValueError):  # The judge reports an annotation that the reward function cannot read.
            truth = (sample.get("reward_model") or {}).get("ground_truth")
            annotation = read_truth(task, truth, extra, sample.get("data_source"))
            outside = [x for x in task.coordinates(annotation) if not 0 <= x <= SCALE] if task.coordinates else []
            if outside and self._judge.scores_with_our_tasks(sample):
                yield "box_outside_image", f"it has the coordinate {outside[0]:g}"
            shapes = [self._shapes.get(item.identity) for item in media if item.is_video]
            lengths = [shape.seconds for shape in shapes if isinstance(shape, Shape) and shape.seconds]
            if len(lengths) == len(clips) == 1:
                lengths = [max(min(lengths[0], clips[0].end) - clips[0].start, LATE_BY)]
            seconds = max(lengths, default=None) or read_optional(extra.get("video_second") or extra.get("duration"))
            last = task.last_second(annotation) or 0
            if seconds and last > seconds + LATE_BY:
                yield "span_beyond_clip", f"it reaches {last:g} s, in a clip of {seconds:g} s"

    def _report(self, sample: Any, where: str, kind: str, reason: str) -> None:
        extra = sample.get("extra_info") if isinstance(sample, dict) else None
        origin = f" (from {extra['origin']})" if isinstance(extra, dict) and extra.get(FORMAT_KEY) else ""
        self._tasks[_task_of(sample)][kind] += 1
        self._faults.add(kind, f"{where}{origin}: {reason}")


def _read_clips(entries: Any) -> list[Clip]:
    with contextlib.suppress(OraRLError):
        return [read_entry(entry) for entry in entries or ()]
    return []


def _measure_or_error(media: Media) -> Shape | OraRLError:
    try:
        return measure(media, decodes=True)
    except OraRLError as error:
        return error


def _task_of(sample: Any) -> str:
    return str(sample.get("data_source") or "(none)") if isinstance(sample, dict) else "(none)"


@dataclass(frozen=True)
class EasyR1Reader:
    """Reads EasyR1's data sets as verl's."""

    keys: Keys  # A record without the prompt's key is read by `problem`, as in EasyR1's examples.
    answer_key: str | None
    image_dir: Path | None
    uses_tasks: bool  # as with worker.reward.reward_function=orarl
    task: str | None

    def open(self, path: Path) -> Callable[[Record], dict[str, Any]]:
        """Return a function that turns the file's records into samples, and raises where the run could not."""
        if self.uses_tasks and not has_layout(path):
            source = Source(path, task=self.task, media_root=self.image_dir, missing_media="keep", split=ALL_SPLITS)
            converter = Converter(replace(source, skip_media=True), EASYR1)
            return lambda record: converter.convert(record).sample
        return self._read

    def _read(self, record: Record) -> dict[str, Any]:
        columns = read_object(record)
        prompt_key = self.keys.prompt if self.keys.prompt in columns else PROBLEM
        answer_key = self.answer_key or (ANNOTATION if self.uses_tasks else ANSWER)
        if answer_key not in columns:
            raise OraRLError(f"it has no `{answer_key}` (--answer-key). {suggest(answer_key, columns)[:-1]}")
        text = columns.get(prompt_key)
        if not isinstance(text, str):
            raise OraRLError(f"its `{prompt_key}` is not text (--prompt-key)")
        media_keys = self.keys.image, self.keys.video
        images, videos = (self._locate(columns.get(key) or [], key) for key in media_keys)
        files = ([locate(item, False) for item in entries if isinstance(item, str)] for entries in (images, videos))
        if reason := why_unreadable(*files):
            raise OraRLError(reason)
        others = {name: value for name, value in columns.items() if name not in media_keys}
        sample = as_sample(others, answer_key, record.line, self.task)
        return sample | {"prompt": [{"role": "user", "content": text}], "images": images, "videos": videos}

    def _locate(self, entries: Any, key: str) -> list[Any]:
        if not isinstance(entries, list):
            raise OraRLError(f"its `{key}` is not a list: {excerpt(entries)}")
        located: list[Any] = []
        for entry in entries:
            if isinstance(entry, dict) and not entry.get("bytes"):  # `datasets` opens the path of a declared image.
                entry = entry.get("path")
            if isinstance(entry, str):
                located.append(entry if "://" in entry else os.path.join(self.image_dir or "", entry))
            else:
                located.append({"bytes": entry["bytes"] if isinstance(entry, dict) else entry})
        return located
