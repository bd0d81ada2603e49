"""Replaces each list or record among a sample's annotations by the one text in it that can become an oracle.

Such a cell may hold several right answers or several traces:

    the cell                            the reward function          the text is
    {"target": ["NYC", "New York"]}     looks for any target         NYC
    [a wrong trace, a right one]        reads the final answer       the right trace
    {"inputs": [2], "outputs": [4]}     runs a program on them       none
    {"name": "Ada", "born": 1815}       demands this very JSON       the whole cell
    [3, 7.5]                            any that refuses 3 and 7.5   the whole cell, as a span or a box is
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from orarl.config import OracleSettings
from orarl.errors import OraRLError
from orarl.oracles.bare import is_bare
from orarl.oracles.finding import DEFAULT_KEY, OracleText, read_column_dialogue, write_annotation
from orarl.oracles.trials import MOST_TRIALS, Trials
from orarl.oracles.writers import Writers
from orarl.rewards.stock_formats import SOLUTION_COLUMNS
from orarl.samples.sample import CHOSEN_ANSWER, Sample, as_text, ground_truth, lookup, question_text, written_answer
from orarl.tasks.annotations import plain, read_annotation
from orarl.tasks.maths.conclusions import as_traces, read_conclusion

_STARTS = ('["', "['", "[{", '{"', "{'")


def _has_parts(cell: Any) -> bool:
    """Return whether the cell is a list or a record, or text that begins like one."""
    if isinstance(cell, str):
        return "".join(cell[:40].split()).startswith(_STARTS)
    return isinstance(value := plain(cell), list | dict) and bool(value)


def _walk(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk(item)
    elif as_text(value) and not isinstance(value, bool):
        yield value


class Readings:
    def __init__(
        self, settings: OracleSettings, trials: Trials, writers: Writers, find: Callable[[Sample], OracleText]
    ) -> None:
        """`find` returns the oracle of a sample whose cells are plain."""
        self._settings, self._trials, self._writers, self._find = settings, trials, writers, find
        self._outcomes: dict[Hashable, Counter[str]] = defaultdict(Counter)

    def read(self, sample: Sample) -> tuple[Sample, str]:
        """Return the sample with plain cells, and why any solution in it is left out."""
        settings, left_out = self._settings, ""
        has_task = settings.template is None and self._writers.find_writing_task(sample) is not None
        if not has_task and (settings.key or not as_text(lookup(sample, DEFAULT_KEY))):
            sample = self._choose_answer(sample)
        has_stock_format = not has_task and self._trials.reward_function.stock_format(sample) is not None
        for key in filter(None, (settings.key, DEFAULT_KEY, *(SOLUTION_COLUMNS if has_stock_format else ()))):
            cell = lookup(sample, key)
            is_response = key == DEFAULT_KEY and isinstance(cell, str)  # The user has written it, even if it is JSON.
            if not is_response and _has_parts(cell) and not read_column_dialogue(sample, key):
                sample = _with_cell(sample, key, cell := self._choose_trace(sample, key))
                left_out = "" if cell else f"no text in its column {key} earns the full score"
            if as_text(cell):
                break
        return sample, left_out

    def _choose_answer(self, sample: Sample) -> Sample:
        if not _has_parts(truth := ground_truth(sample)):
            return sample

        def is_right(answer: str) -> bool:
            reading = {**sample, CHOSEN_ANSWER: answer}
            return self._trials.is_full(sample, write_annotation(reading, self._settings, self._writers.write_bare))

        chosen = self._choose_part(sample.get("data_source"), truth, lambda parts: parts[:MOST_TRIALS], is_right, True)
        return {**sample, CHOSEN_ANSWER: chosen}

    def _choose_trace(self, sample: Sample, key: str) -> str:
        cell, answer, question = lookup(sample, key), written_answer(sample), question_text(sample)

        def is_right(trace: str) -> bool:
            """Any text would earn the full score with the answer appended, so that counts only if it arrives there."""
            conclusion = read_conclusion(trace, answer, question)
            if conclusion is None or not conclusion.is_right:
                return self._trials.is_full(sample, OracleText(trace, key))
            can_score = not self._trials.reward_function.needs_reward_model
            return not can_score or self._trials.is_full(sample, self._find(_with_cell(sample, key, trace)))

        def put_working_first(parts: list[str]) -> list[str]:
            traces = parts if isinstance(cell, Mapping) else as_traces(parts, answer, question)
            return sorted(traces, key=lambda trace: is_bare(trace, answer))

        return self._choose_part((sample.get("data_source"), key), cell, put_working_first, is_right, False)

    def _choose_part(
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


def _with_cell(sample: Sample, key: str, value: Any) -> Sample:
    column, _, rest = key.partition(".")
    return {**sample, key: value} if key in sample else {**sample, column: _with_cell(sample[column], rest, value)}
