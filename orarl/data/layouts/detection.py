"""Lists the layouts by name, and detects which of them a source has."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from orarl.data.layouts import activitynet, charades, got10k, refcoco, tables
from orarl.data.readers import find_suffix
from orarl.data.records import Record, Values, field_name
from orarl.data.sources import Source
from orarl.errors import OraRLError, suggest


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
    "activitynet": Layout("temporal_grounding", activitynet.read_activitynet),
    "charades": Layout("temporal_grounding", charades.read_charades),
    "got10k": Layout("tracking", got10k.read_got10k, media_by_id=False, has_frames=True),
    "gsm8k": Layout("math", media_by_id=False),
    "nextqa": Layout(
        "video_qa",
        columns=("video", "question", "a0", "a1"),
        fields={"problem_id": "qid"},
        convert=tables.next_qa,
        also_reads=("a2", "a3", "a4"),
        option_numbers="from-0",
    ),
    "qvhighlights": Layout(
        "temporal_grounding",
        columns=("qid", "query", "vid"),
        fields={"video": "vid", "answer": "relevant_windows", **_LENGTH_AND_ID},
    ),
    "refcoco": Layout("spatial_grounding", refcoco.read_refcoco),
    "timer1": Layout(
        "temporal_grounding",
        columns=("video", "sentence", "timestamp"),
        fields={"question": "sentence", "answer": "timestamp", **_LENGTH_AND_ID},
    ),
    "tvgbench": Layout(
        "temporal_grounding", columns=("path", "duration", "start", "end", "answer"), fields=_WINDOW, media_by_id=False
    ),
    "verl": Layout(
        convert=tables.verl,
        columns=("prompt", "reward_model"),
        also_reads=("data_source", "extra_info", "question", "index", "origin"),
        media_by_id=False,
    ),
    "videor1": Layout(
        convert=tables.video_r1,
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
_BY_SUFFIX = {".txt": "charades", ".p": "refcoco", ".pkl": "refcoco", ".pickle": "refcoco"}
_RECORDS_READ = 10


def detect_layout(source: Source, header: Collection[str]) -> str:
    if source.layout is not None:
        if source.layout not in LAYOUTS:
            raise OraRLError(f"No layout is named {source.layout!r}. {suggest(str(source.layout), LAYOUTS)}")
        return source.layout
    if got10k.find_sequences(source.input):
        return "got10k"
    if name := _BY_SUFFIX.get(find_suffix(source.input)):
        return name
    objects = (record.value for record in tables.read_table(source, header) if isinstance(record.value, dict))
    for fields in itertools.islice(objects, _RECORDS_READ):
        if activitynet.is_activitynet(fields):
            return "activitynet"
        values = {field_name(name): value for name, value in fields.items()}
        for name, layout in LAYOUTS.items():
            if layout.columns and values.keys() >= set(layout.columns):
                return name
        if "question" in values and "####" in str(values.get("answer")):
            return "gsm8k"
    return "records"
