"""Reads EasyR1's data sets as verl's, for `orarl data check`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orarl.data.easyr1_layout import ANNOTATION, ANSWER, EASYR1, PROBLEM, as_sample, has_layout, why_unreadable
from orarl.data.media import locate
from orarl.data.prepare.conversion import Converter
from orarl.data.records import Record, read_object
from orarl.data.sources import ALL_SPLITS, Source
from orarl.data.verl_layout import Keys
from orarl.errors import OraRLError, excerpt, suggest


@dataclass(frozen=True)
class EasyR1Reader:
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
