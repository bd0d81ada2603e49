"""ActivityNet Captions: one object from each video's id to its `duration`, `timestamps` and `sentences`."""

from collections.abc import Iterator
from typing import Any

from orarl.data.layouts.layout import Layout
from orarl.data.readers.json_files import read_json
from orarl.data.readers.text_files import Progress
from orarl.data.records import Record
from orarl.data.sources import Source
from orarl.errors import OraRLError


def is_activitynet(value: Any) -> bool:
    first = next(iter(value.values()), None) if isinstance(value, dict) else None
    return isinstance(first, dict) and "sentences" in first


def _read(source: Source, progress: Progress | None) -> Iterator[Record]:
    for row in read_json(source.input, progress):
        if not is_activitynet(row.value):
            raise OraRLError(f"{source.input}, {row.place} does not map video ids to `timestamps` and `sentences`.")
        for video, entry in row.value.items():
            spans, sentences = (entry.get(key) if isinstance(entry, dict) else 0 for key in ("timestamps", "sentences"))
            if not (isinstance(spans, list) and isinstance(sentences, list) and len(spans) == len(sentences)):
                yield Record(row.line, f"video {video}", None, "its `timestamps` and `sentences` do not pair up")
                continue
            for number, (span, sentence) in enumerate(zip(spans, sentences, strict=True), 1):
                values = {"video": video, "question": sentence, "answer": span, "video_second": entry.get("duration")}
                yield Record(row.line, f"video {video}, sentence {number}", values)


LAYOUT = Layout(_read, task="temporal_grounding", names_media_by_id=True)
