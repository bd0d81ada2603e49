"""The learning benchmark's results, in files that are committed, so that any checkout can go on where one stopped."""

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock


class Results:
    def __init__(self, name: str) -> None:
        self._path = Path(__file__).with_name("results") / name

    def read(self) -> dict[str, Any]:
        return dict(json.loads(self._path.read_text())) if self._path.exists() else {}

    def put(self, keys: Sequence[str], value: Any) -> None:
        with FileLock(Path(tempfile.gettempdir(), "orarl-results.lock")):  # Several tasks may run at once.
            place = everything = self.read()
            for key in keys[:-1]:
                place = place.setdefault(key, {})
            place[keys[-1]] = value
            text = json.dumps(everything, indent=1, sort_keys=True)
            draft = self._path.with_suffix(".draft")
            draft.write_text(re.sub(r"\[[^][{}]*\]", lambda row: "".join(row[0].split()), text) + "\n")
            draft.replace(self._path)


TUNING = Results("tuning.json")  # the validation reward by task, method and rate
LEARNING = Results("learning.json")  # the runs through verl by task, method and seed


def best_rate(task: str, method: str) -> float:
    """Return the rate with the best validation reward. Of equally good ones, that nearest to the sweep's middle."""
    rewards = TUNING.read()[task][method]
    rates = sorted(rewards, key=float)
    return float(max(rates, key=lambda rate: (rewards[rate], -abs(rates.index(rate) - (len(rates) - 1) / 2))))
