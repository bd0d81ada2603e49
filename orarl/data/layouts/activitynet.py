"""Reads ActivityNet Captions: one object from each video's id to its `duration`, `timestamps` and `sentences`."""

from collections.abc import Iterator
from typing import Any

from orarl.data.readers.text_files import read_json
from orarl.data.records import Record
from orarl.data.sources import Source
from orarl.errors import OraRLError


def is_activitynet(value: Any) -> bool:
    first = next(iter(value.values()), None) if isinstance(value, dict) else None
    return isinstance(first, dict) and "sentences" in first


def read_activitynet(source: Source) -> Iterator[Record]:
    for line, place, videos, _ in read_json(source.input):
        if not is_activitynet(videos):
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
