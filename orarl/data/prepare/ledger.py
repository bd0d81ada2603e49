"""The account of a run: every row that is left out, and the counts for the manifest."""

import json
from collections import Counter
from typing import Any, TextIO

from orarl.data.sources import Source
from orarl.data.tally import Tally


class Ledger:
    """Of one source."""

    def __init__(self, source: Source, left_out: TextIO) -> None:
        self.file, self._listing = str(source.input), left_out
        self.rows = 0
        self.train: Counter[str] = Counter()  # by task
        self.held_out: Counter[str] = Counter()
        self.left_out, self.notes = Tally(), Tally()

    def leave_out(self, line: int, place: str, kind: str, reason: str) -> None:
        self.left_out.add(kind, f"{self.file}, {place}: {reason}")
        entry = {"file": self.file, "line": line, "place": place, "kind": kind, "reason": reason}
        self._listing.write(json.dumps(entry) + "\n")

    def describe(self) -> dict[str, Any]:
        kept = {"train": dict(sorted(self.train.items())), "held_out": dict(sorted(self.held_out.items()))}
        return {"rows": self.rows, **kept, "left_out": self.left_out.describe(), "notes": self.notes.describe()}
