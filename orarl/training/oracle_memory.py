"""What a run learns about its oracles from step to step: where the model reasons, and which responses it got right.

Both are saved with each checkpoint, so that a resumed run chooses the oracles that an unbroken one would.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from orarl.algorithm.diagnostics import FAILS_UP_TO
from orarl.algorithm.groups import Flags, Floats, Groups, Ints
from orarl.config import EPS, OracleSettings
from orarl.data.schema import FORMAT_KEY, check_format
from orarl.errors import OraRLError
from orarl.oracles.bare import BareWatch, Evidence
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Fault, Oracle
from orarl.oracles.successes import SuccessStore
from orarl.training.rows import Prompt

logger = logging.getLogger(__name__)

WATCH_FORMAT = 1
WATCH_FILE, SUCCESSES_FILE = "orarl_bare_answers.json", "orarl_successes.parquet"


class OracleMemory:
    def __init__(
        self, settings: OracleSettings, stop_ids: frozenset[int], max_tokens: int, decode: Callable[[list[int]], str]
    ) -> None:
        """A response is whole if it ends in one of the `stop_ids`, and may have up to `max_tokens`."""
        self._stop_ids, self._max_tokens, self._decode = stop_ids, max_tokens, decode
        self._watch = BareWatch() if settings.bare == "auto" else None
        self._store = SuccessStore(settings.own_successes_max_tokens) if settings.own_successes else None

    def choose_oracle(self, prompt: Prompt) -> Prompt:
        """Before sampling, withhold a bare answer or put the model's own success in the place of an unusable oracle."""
        prompt = self._apply_watch(prompt)
        tokens = None if self._store is None else self._store.get(prompt.key)
        if tokens is None or len(tokens) > self._max_tokens:  # A resumed run may have a lower limit.
            return prompt
        text = OracleText(self._decode(tokens), "an earlier rollout with the full score")
        return replace(prompt, oracle=Oracle(prompt.oracle.sample, text, tokens), replaced_oracle=prompt.oracle)

    def watch(self, prompts: Sequence[Prompt], groups: Groups, rewards: Floats, lengths: Ints) -> list[Prompt]:
        """Compare a step's rollouts with their bare oracles, and return the prompts with any of those withheld.

        This comes before the plan, so the step that shows the model's reasoning does not train on bare answers either.
        """
        if self._watch is None:
            return list(prompts)
        is_watched = groups.has_oracle & np.array([prompt.oracle.source.is_bare for prompt in prompts])
        longer_by = lengths - groups.oracle_value(lengths.astype(float)).astype(int)[groups.of_row]
        scoring = np.flatnonzero(is_watched[groups.of_row] & ~groups.is_oracle & (rewards > FAILS_UP_TO + EPS))
        rows_of_task = defaultdict(list)
        for row in scoring:
            rows_of_task[prompts[groups.of_row[row]].task].append(row)
        for task, rows in rows_of_task.items():
            oracle_lengths = [len(prompts[group].oracle.token_ids) for group in groups.of_row[rows]]
            self._watch.observe(task, (longer_by[rows] + oracle_lengths).tolist(), oracle_lengths)
        return [self._apply_watch(prompt) for prompt in prompts]

    def remember(
        self,
        prompts: Sequence[Prompt],
        groups: Groups,
        is_success: Flags,
        read_responses: Callable[[Ints], list[list[int]]],
    ) -> dict[str, float]:
        """Store a success of each prompt whose data gives it no usable oracle, and return the store's metrics.

        The `prompts` hold the verdicts on their oracles.
        """
        if self._store is None:
            return {}
        for prompt in prompts:
            if prompt.replaced_oracle is not None and prompt.oracle.fault is not None:
                self._store.remove(prompt.key)  # It no longer scores.
        needs_one = np.array([p.replaced_oracle is not None or p.oracle.fault is not None for p in prompts])
        rows = np.flatnonzero(is_success & needs_one[groups.of_row])
        for row, tokens in zip(rows, read_responses(rows) if len(rows) else [], strict=True):
            if tokens[-1] in self._stop_ids:  # A response that the limit cut off would teach the model not to end.
                self._store.put(prompts[groups.of_row[row]].key, tokens)
        return {"orarl/successes_stored": float(len(self._store)), "orarl/successes_forgotten": self._store.forgotten}

    def save(self, folder: Path) -> None:
        """Write the files into the folder of a checkpoint's actor, which the host removes with that checkpoint."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in (WATCH_FILE, SUCCESSES_FILE):
            (folder / name).unlink(missing_ok=True)  # An earlier run may have used this folder.
        if self._watch is not None and self._watch.evidence:
            tasks = {task: asdict(evidence) for task, evidence in self._watch.evidence.items()}
            (folder / WATCH_FILE).write_text(json.dumps({FORMAT_KEY: WATCH_FORMAT, "tasks": tasks}, indent=2) + "\n")
        if self._store is not None:
            self._store.save(folder / SUCCESSES_FILE)

    def load(self, folder: Path) -> None:
        if self._watch is not None and (folder / WATCH_FILE).exists():
            self._watch.evidence = _read_evidence(folder / WATCH_FILE)
        if self._store is None:
            return
        if (folder / SUCCESSES_FILE).exists():
            self._store.load(folder / SUCCESSES_FILE)
        logger.info("orarl: resuming with the model's own successes on %d prompts, from %s.", len(self._store), folder)

    def _apply_watch(self, prompt: Prompt) -> Prompt:
        oracle = prompt.oracle
        if self._watch is None or not oracle.source.is_bare or oracle.fault is Fault.BARE:
            return prompt
        return (
            replace(prompt, oracle=oracle.withheld(BareWatch.REASON)) if self._watch.withholds(prompt.task) else prompt
        )


def _read_evidence(path: Path) -> dict[str, Evidence]:
    try:
        saved = json.loads(path.read_bytes())
        check_format(path, saved[FORMAT_KEY], WATCH_FORMAT)
        return {task: Evidence(float(seen["long"]), float(seen["total"])) for task, seen in saved["tasks"].items()}
    except OraRLError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise OraRLError(f"Cannot read {path}: {error!r}. Remove that file to resume without it.") from None
