"""Counts findings by kind, and keeps the first few of each as examples."""

from collections import Counter
from typing import Any


class Tally:
    def __init__(self, most_examples: int | None = 3) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = {}
        self._most = most_examples

    def add(self, kind: str, example: str) -> None:
        self.counts[kind] += 1
        if self._most is None or self.counts[kind] <= self._most:
            self.examples.setdefault(kind, []).append(example)

    def describe(self) -> dict[str, Any]:
        return {kind: {"rows": count, "examples": self.examples[kind]} for kind, count in sorted(self.counts.items())}
