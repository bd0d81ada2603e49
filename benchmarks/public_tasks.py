"""The public tasks of the learning benchmark: how a record becomes a question, and how a response is scored.

The data folder holds NAME-train.jsonl, NAME-val.jsonl and NAME-test.jsonl for each of these:

    banking77   text, category               Casanueva et al., PolyAI-LDN/task-specific-datasets, CC BY 4.0
    xquad       context, question, answer    Artetxe et al., google-deepmind/xquad, CC BY-SA 4.0
    svamp       question, solution, answer   Patel et al., arkilpatel/SVAMP, MIT
"""

import re
from pathlib import Path
from typing import Any

import orarl
from orarl.cli.main import main

SYSTEM = "Be brief."
# The flags of `orarl data prepare`. SVAMP's answer is the last number, which the built-in task `math` wants in a box.
FLAGS = {
    "banking77": [
        *("--task", "token_f1", "--instruction", ""),
        *("--template", "Name the topic of this message to a bank: {{text}}"),
        *("--field", "answer={{category | lower | replace('_', ' ')}}"),
    ],
    "xquad": ["--task", "token_f1", "--instruction", "", "--template", r"{{context}}\n{{question}}"],
    "svamp": ["--task", "svamp", "--reward", __file__],
}
_NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")


def prepare(folder: Path, source: str, part: str, has_solutions: bool, out: Path) -> None:
    file = folder / f"{source}-{part.removesuffix('idation')}.jsonl"
    flags = [*FLAGS[source], *(["--ignore", "solution"] if source == "svamp" and not has_solutions else [])]
    if main(["data", "prepare", str(file), *flags, "--system", SYSTEM, "--out", str(out)]):
        raise SystemExit(1)


def compute_score(data_source: str, solution_str: str, ground_truth: str, **arguments: Any) -> float:
    """SVAMP's last number must be exact. The others have the built-in reward."""
    if data_source != "svamp":
        return orarl.compute_score(data_source, solution_str, ground_truth, **arguments)["score"]
    numbers = _NUMBER.findall(solution_str)
    return float(bool(numbers) and float(numbers[-1].replace(",", "")) == float(ground_truth))
