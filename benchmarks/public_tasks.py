"""The public tasks of the learning benchmark: how a record becomes a question, and how a response is scored.

The data folder holds NAME-train.jsonl, NAME-val.jsonl and NAME-test.jsonl for each of these:

    banking77   text, category               Casanueva et al., PolyAI-LDN/task-specific-datasets, CC BY 4.0
    xquad       context, question, answer    Artetxe et al., google-deepmind/xquad, CC BY-SA 4.0
    svamp       question, solution, answer   Patel et al., arkilpatel/SVAMP, MIT
"""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from toy_tasks import Example

SOURCES = ("banking77", "xquad", "svamp")
_NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")


def read_examples(folder: Path, source: str, part: str) -> list[Example]:
    lines = (folder / f"{source}-{part.removesuffix('idation')}.jsonl").read_text(encoding="utf-8").splitlines()
    return [_as_example(source, json.loads(line)) for line in lines]


def _as_example(source: str, record: dict[str, str]) -> Example:
    if source == "banking77":
        topic = record["category"].lower().replace("_", " ")
        return Example(f"Name the topic of this message to a bank: {record['text']}", topic)
    if source == "xquad":
        return Example(f"{record['context']}\n{record['question']}", record["answer"])
    return Example(record["question"], record["answer"], record["solution"])


def compute_score(data_source: str, solution_str: str, ground_truth: str, **_: Any) -> float:
    """SVAMP's last number must be exact. The others earn the F1 of their words, without case and punctuation."""
    if data_source == "svamp":
        numbers = _NUMBER.findall(solution_str)
        return float(bool(numbers) and float(numbers[-1].replace(",", "")) == float(ground_truth))
    said, meant = (Counter(re.findall(r"\w+", text.lower())) for text in (solution_str, ground_truth))
    return 2 * (said & meant).total() / max(said.total() + meant.total(), 1)
