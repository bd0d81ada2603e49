"""What a run learns about its oracles from step to step: where the model reasons, and which responses it got right.

Both are saved with each checkpoint, so that a resumed run chooses the oracles that an unbroken one would.
"""

import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from orarl.algorithm.diagnostics import FAILS_UP_TO
from orarl.algorithm.groups import Flags, Floats, Groups, Ints
from orarl.config import EPS, OracleSettings
from orarl.data.schema import FORMAT_KEY, check_format
from orarl.errors import OraRLError
from orarl.oracles.bare import SHORT_ORACLE, BareWatch, Evidence
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Fault, Oracle
from orarl.oracles.successes import SuccessStore
from orarl.tasks.formats import THINK
from orarl.training.rows import Prompt, ScoredRows

logger = logging.getLogger(__name__)

WATCH_FORMAT = 1
WATCH_FILE, SUCCESSES_FILE = "orarl_bare_answers.json", "orarl_successes.parquet"
_FAILURES_READ = 16  # In each step, the watch reads the start of this many of a task's failed rollouts.


class OracleMemory:
    def __init__(self, settings: OracleSettings, tokenizer: Any, stop_ids: frozenset[int], max_tokens: int) -> None:
        """A response is whole if it ends in one of the `stop_ids`, and may have up to `max_tokens`."""
        self._tokenizer, self._stop_ids, self._max_tokens = tokenizer, stop_ids, max_tokens
        self._watch = BareWatch() if settings.bare == "auto" else None
        self._store = SuccessStore(settings.own_successes_max_tokens) if settings.own_successes else None

    def choose_oracle(self, prompt: Prompt) -> Prompt:
        """Before sampling, withhold a bare answer, and put the model's own success in the place of a lacking oracle."""
        prompt = self._apply_watch(prompt)
        if self._store is None or prompt.oracle.fault is None or prompt.loop:
            return prompt
        tokens = self._store.get(prompt.key)
        if tokens is None or len(tokens) > self._max_tokens:  # A resumed run may have a lower limit.
            return prompt
        text = OracleText(self._tokenizer.decode(tokens, skip_special_tokens=True), "an earlier success")
        return replace(prompt, oracle=Oracle(prompt.oracle.sample, text, tokens), replaced_oracle=prompt.oracle)

    def watch(self, rows: ScoredRows, groups: Groups, rewards: Floats) -> list[Prompt]:
        """Compare a step's rollouts with their bare oracles, and return the prompts with any of those withheld.

        This comes before the plan, so the step that shows the model's reasoning does not train on bare answers either.
        """
        if self._watch is None:
            return list(rows.prompts)
        is_watched = groups.has_oracle & np.array([_may_be_bare(prompt) for prompt in rows.prompts])
        tasks = np.array([prompt.task for prompt in rows.prompts])
        oracle_lengths = np.array([len(prompt.oracle.token_ids) for prompt in rows.prompts])[groups.of_row]
        prompt_lengths = groups.oracle_value(rows.lengths.astype(float))[groups.of_row] - oracle_lengths
        for task in dict.fromkeys(tasks[is_watched].tolist()):
            rollouts = np.flatnonzero((is_watched & (tasks == task))[groups.of_row] & ~groups.is_oracle)
            has_scored = rewards[rollouts] > FAILS_UP_TO + EPS
            counted = [*rollouts[has_scored], *self._find_thinking(rollouts[~has_scored], rows)]
            self._watch.observe(
                task, (rows.lengths - prompt_lengths)[counted].tolist(), oracle_lengths[counted].tolist()
            )
        return [self._apply_watch(prompt) for prompt in rows.prompts]

    def remember(
        self,
        prompts: Sequence[Prompt],
        groups: Groups,
        is_success: Flags,
        read_responses: Callable[[Ints], list[list[int]]],
    ) -> dict[str, float]:
        """Store a success of each prompt whose oracle is withheld, missing or too long, and return metrics.

        The `prompts` hold the verdicts on their oracles. A rejected oracle is tried again in the next epoch, because
        the reward function may only have timed out.
        """
        if self._store is None:
            return {}
        for prompt in prompts:
            if prompt.replaced_oracle is not None and prompt.oracle.fault is not None:
                self._store.remove(prompt.key)  # It no longer scores.
        faults = [(prompt.replaced_oracle or prompt.oracle).fault for prompt in prompts]
        needs_one = np.array([fault not in (None, Fault.REJECTED) for fault in faults])
        is_one_turn = np.array([not prompt.loop for prompt in prompts])  # A stored response does not show its turns.
        rows = np.flatnonzero(is_success & (needs_one & is_one_turn)[groups.of_row])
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

    def _find_thinking(self, failed: Ints, rows: ScoredRows) -> list[int]:
        """Return some of the failed rollouts that open a think block, as a model does whose thoughts the limit cuts."""
        if not len(failed):
            return []
        chosen = failed[:: math.ceil(len(failed) / _FAILURES_READ)]
        starts = self._tokenizer.batch_decode([tokens[:SHORT_ORACLE] for tokens in rows.read_responses(chosen)])
        return [row for row, start in zip(chosen.tolist(), starts, strict=True) if start.lstrip().startswith(THINK)]

    def _apply_watch(self, prompt: Prompt) -> Prompt:
        if self._watch is not None and self._watch.withholds(prompt.task) and _may_be_bare(prompt):
            return replace(prompt, oracle=prompt.oracle.withheld(BareWatch.REASON))
        return prompt


def _may_be_bare(prompt: Prompt) -> bool:
    oracle = prompt.oracle
    if prompt.replaced_oracle is not None or oracle.fault is Fault.BARE or prompt.loop:
        return False
    return oracle.source.is_bare or 0 < len(oracle.token_ids) <= SHORT_ORACLE


def _read_evidence(path: Path) -> dict[str, Evidence]:
    try:
        saved = json.loads(path.read_bytes())
        check_format(path, saved[FORMAT_KEY], WATCH_FORMAT)
        return {task: Evidence(float(seen["long"]), float(seen["total"])) for task, seen in saved["tasks"].items()}
    except OraRLError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise OraRLError(f"Cannot read {path}: {error!r}. Remove that file to resume without it.") from None
