"""Takes one response out of a cell that holds a list or a record, such as several right answers or several traces.

the cell                            the reward function          the text is
{"target": ["NYC", "New York"]}     looks for any target         NYC
[a wrong trace, a right one]        reads the final answer       the right trace
{"inputs": [2], "outputs": [4]}     runs a program on them       none
{"name": "Ada", "born": 1815}       demands this very JSON       the whole cell
[3, 7.5]                            any that refuses 3 and 7.5   the whole cell, as a span or a box is
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from orarl.data.samples import as_text
from orarl.errors import OraRLError
from orarl.oracles.trials import MOST_TRIALS
from orarl.tasks.annotations import plain, read_annotation

_STARTS = ('["', "['", "[{", '{"', "{'")


def has_parts(cell: Any) -> bool:
    """Return whether the cell is a list or a record, or text that begins like one."""
    if isinstance(cell, str):
        return "".join(cell[:40].split()).startswith(_STARTS)
    return isinstance(value := plain(cell), list | dict) and bool(value)


class Parts:
    def __init__(self) -> None:
        self._outcomes: dict[Hashable, Counter[str]] = defaultdict(Counter)

    def choose(
        self,
        kind: Hashable,
        cell: Any,
        arrange: Callable[[list[str]], Sequence[str]],
        is_right: Callable[[str], bool],
        may_give_up: bool,
    ) -> str:
        """Return the first of the arranged parts that is right, or else the whole cell if only that is, or empty text.

        Once the first cells of a `kind` have had no right part, the later ones cost no call of the reward function.
        """
        outcomes = self._outcomes[kind]
        if outcomes.total() >= MOST_TRIALS and not outcomes["part"] and (outcomes["whole"] or may_give_up):
            return as_text(cell) if outcomes["whole"] else ""
        values, whole = [], as_text(cell)
        with contextlib.suppress(OraRLError):  # A value that is too large to read has no part.
            if isinstance(read := read_annotation(cell), str):
                return whole
            values = list(_walk(read))
        parts = list(map(as_text, values))
        if part := next(filter(is_right, arrange(parts)), ""):
            outcomes["part"] += 1
            return part
        is_numbers = "{" not in whole and not any(isinstance(value, str) for value in values)
        is_whole = is_numbers or (is_right(whole) and not is_right(" ".join(parts)))
        outcomes["whole" if is_whole else "none"] += 1
        return whole if is_whole else ""


def _walk(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk(item)
    elif as_text(value) and not isinstance(value, bool):
        yield value
