"""Reads the samples of a data set as questions for a model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orarl.data.samples import ground_truth
from orarl.data.verl_layout import Keys
from orarl.errors import OraRLError
from orarl.evaluation.scoring.predictions import Prediction
from orarl.inference.answers import Chat
from orarl.inference.chats import digest, read_chats
from orarl.tasks.annotations import plain


class Question(NamedTuple):
    chat: Chat
    fields: dict[str, Any]  # what its prediction records beside the response

    def answered(self, response: str, starts_in_think_block: bool = False, number: str | None = None) -> Prediction:
        sample = {name: self.fields[name] for name in ("data_source", "extra_info")}
        sample["reward_model"] = {"ground_truth": self.fields["ground_truth"]}
        return Prediction(self.chat.where, sample, response, starts_in_think_block, number)


def read_questions(paths: Sequence[Path], keys: Keys) -> list[Question]:
    questions = []
    for path in paths:
        for chat, sample in read_chats(path, keys, "`orarl data prepare` writes what this command reads."):
            fields = {"data_source": str(sample.get("data_source")), "ground_truth": ground_truth(sample)}
            fields |= {"extra_info": sample.get("extra_info") or {}, "prompt": digest(chat.messages)}
            questions.append(Question(chat, json.loads(json.dumps(plain(fields), default=str))))
    if not questions:
        raise OraRLError(f"There is no row in {', '.join(map(str, paths))}.")
    return questions
