"""Accounts for every record of a source: it lists those that are left out, and counts all for the manifest."""

import json
from collections import Counter
from typing import Any, TextIO

from orarl.data.prepare.conversion import Converter, Notes
from orarl.data.tally import Tally


class Ledger:
    def __init__(self, converter: Converter, listing: TextIO) -> None:
        self.converter, self._listing = converter, listing
        self.file = str(converter.source.input)
        self.records = 0
        self.train: Counter[str] = Counter()  # by task
        self.held_out: Counter[str] = Counter()
        self.left_out, self.notes = Tally(), Tally()

    def keep(self, place: str, task: str, notes: Notes, is_held_out: bool) -> None:
        counts = self.held_out if is_held_out else self.train
        counts[task] += 1
        for kind, reason in notes:
            self.notes.add(kind, f"{self.file}, {place}: {reason}")

    def leave_out(self, line: int, place: str, kind: str, reason: str) -> None:
        self.left_out.add(kind, f"{self.file}, {place}: {reason}")
        entry = {"file": self.file, "line": line, "place": place, "kind": kind, "reason": reason}
        self._listing.write(json.dumps(entry) + "\n")

    def describe(self) -> dict[str, Any]:
        kept = {"train": dict(sorted(self.train.items())), "held_out": dict(sorted(self.held_out.items()))}
        findings = {"left_out": self.left_out.describe(), "notes": self.notes.describe()}
        return {**self.converter.describe(), "rows": self.records, **kept, **findings}
