"""Reads the samples of a data set as questions for a model."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orarl.data.media import REMOTE
from orarl.data.readers import read_records
from orarl.data.samples import ground_truth
from orarl.data.verl_layout import Keys, as_messages, declares_images, read_prompt
from orarl.errors import OraRLError
from orarl.evaluation.scoring.predictions import Prediction
from orarl.inference.answers import Chat
from orarl.tasks.formats import plain


class Question(NamedTuple):
    chat: Chat
    fields: dict[str, Any]  # what its prediction records beside the response

    def with_empty_answer(self) -> Prediction:
        truth = {"reward_model": {"ground_truth": self.fields["ground_truth"]}}
        return Prediction(self.chat.where, self.fields | truth, "")


def read_questions(paths: Sequence[Path], keys: Keys) -> list[Question]:
    questions = []
    for path in paths:
        has_declared_images = declares_images(path)
        for row in read_records(path, (keys.prompt,)):
            where, sample = f"{path}, {row.place}", row.value
            try:
                if row.error:
                    raise OraRLError(row.error)
                _, media = read_prompt(sample, keys, has_declared_images)
                if ground_truth(sample) is None:
                    raise OraRLError("it has no reward_model.ground_truth")
            except OraRLError as error:
                raise OraRLError(f"{where}: {error}. `orarl data prepare` writes what this command reads.") from None
            if missing := [item for item in media if item.is_missing and not item.path.startswith(REMOTE)]:
                raise OraRLError(f"{where}: there is no file {missing[0]}. `orarl data check` lists all such rows.")
            messages = as_messages(sample, keys)
            fields = {"data_source": str(sample.get("data_source")), "ground_truth": ground_truth(sample)}
            fields |= {"extra_info": sample.get("extra_info") or {}, "prompt": digest(messages)}
            questions.append(Question(Chat(where, messages), json.loads(json.dumps(plain(fields), default=str))))
    if not questions:
        raise OraRLError(f"There is no row in {', '.join(map(str, paths))}.")
    return questions


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
