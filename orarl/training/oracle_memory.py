"""What a run learns from step to step: where the model reasons, what it got right, and how each prompt fared.

Each checkpoint holds all of it, so that a resumed run chooses the oracles and rollouts that an unbroken one would.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from orarl.algorithm.groups import Flags, Groups, Ints
from orarl.config import Settings
from orarl.errors import OraRLError
from orarl.oracles import bare
from orarl.oracles.bare import Evidence, Rollout, WatchedGroup, is_as_good_as_bare
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import SCORE_TOLERANCE, Fault, Oracle
from orarl.oracles.successes import SuccessStore
from orarl.samples.sample import FORMAT_KEY, check_format
from orarl.training.allotment import Visits
from orarl.training.rows import Prompt, ScoredRows

logger = logging.getLogger(__name__)

WATCH_FORMAT = 2
WATCH_FILE, SUCCESSES_FILE, VISITS_FILE = "orarl_bare_answers.json", "orarl_successes.parquet", "orarl_visits.pt"
_FILES = WATCH_FILE, SUCCESSES_FILE, VISITS_FILE
_ROLLOUTS_READ = 96  # In each step, the watch reads whole groups of a data source until it has this many rollouts.


class OracleMemory:
    def __init__(self, settings: Settings, tokenizer: Any, stop_ids: frozenset[int], max_tokens: int) -> None:
        """A response is whole if it ends in one of the `stop_ids`, and may have up to `max_tokens`."""
        self._tokenizer, self._stop_ids, self._max_tokens = tokenizer, stop_ids, max_tokens
        oracle = settings.oracle
        self._watches = oracle.bare == "auto"
        self._evidence: dict[str, Evidence] = {}  # by data source
        self._store = SuccessStore(oracle.own_successes_max_tokens) if oracle.own_successes else None
        self.visits = Visits()
        self.set_aside: dict[str, str] = {}  # why the first stage withholds all oracles of these data sources
        self.distillation_rate: float | None = None  # the next step's learning rate, while the run only distils
        self.news: list[str] = []  # what the run has announced, and will repeat at its end

    def announce(self, sentence: str, level: int = logging.WARNING) -> None:
        self.news.append(sentence)
        logger.log(level, "orarl: %s", sentence)

    def decode(self, responses: Sequence[list[int]]) -> list[str]:
        return list(self._tokenizer.batch_decode(responses, skip_special_tokens=True))

    def choose_oracle(self, prompt: Prompt) -> Prompt:
        """Before sampling, withhold a bare answer, and put the model's own success in the place of a lacking oracle."""
        oracle = prompt.oracle
        is_bare = oracle.source.is_bare or is_as_good_as_bare(oracle.source.text, len(oracle.token_ids))
        if oracle.fault is None and prompt.task in self.set_aside:
            prompt = replace(prompt, oracle=oracle.withheld(self.set_aside[prompt.task]))
        elif self._watches and is_bare and oracle.fault is None and not prompt.loop:
            prompt = self.apply_watch(replace(prompt, bare=oracle))
        if prompt.oracle.fault is None:
            return prompt
        tokens = None if self._store is None or prompt.loop else self._store.get(prompt.key)
        if tokens is None or len(tokens) > self._max_tokens:  # A resumed run may have a lower limit.
            return prompt
        text = OracleText(self._tokenizer.decode(tokens, skip_special_tokens=True), "an earlier success")
        own = Oracle(oracle.sample, text, tokens, wrong_score=prompt.reward_range[1] - 2 * SCORE_TOLERANCE)
        return replace(prompt, oracle=own, replaced_oracle=prompt.oracle)

    def withholds(self, task: str) -> bool:
        return task in self._evidence and self._evidence[task].reasons

    def presume_reasoning(self, task: str) -> None:
        self._evidence[task] = Evidence(reasons=True)
        self.announce(f"The bare answers of {task} are now withheld, because the model cannot answer directly.")

    def apply_watch(self, prompt: Prompt) -> Prompt:
        if prompt.bare is not None and prompt.replaced_oracle is None and self.withholds(prompt.task):
            return replace(prompt, oracle=prompt.oracle.withheld(bare.MODEL_REASONS))
        return prompt

    def watch(self, rows: ScoredRows, groups: Groups) -> list[Prompt]:
        """Show the watch a step's rollouts, and return the prompts with any bare answers withheld.

        This comes before the plan, so the step that shows the model's reasoning does not train on bare answers either.
        """
        is_rollout, oracle_scores = ~groups.is_oracle, groups.oracle_value(rows.scores)
        best = groups.policy.max(rows.scores[is_rollout])
        chosen: dict[str, list[Ints]] = defaultdict(list)
        for number in np.argsort(-best, kind="stable"):  # The rare successes say most.
            prompt = rows.prompts[number]
            if prompt.bare is not None and sum(map(len, chosen[prompt.task])) < _ROLLOUTS_READ:
                chosen[prompt.task].append(np.flatnonzero(is_rollout & (groups.of_row == number)))
        for task, members in chosen.items():
            if not (members := [own for own in members if len(own)]):
                continue
            responses, watched = iter(rows.read_responses(np.concatenate(members))), []
            for own in members:
                prompt = rows.prompts[number := groups.of_row[own[0]]]
                is_scored = groups.has_oracle[number] and prompt.replaced_oracle is None
                score = float(oracle_scores[number]) if is_scored else None
                watched.append(
                    self._as_watched(prompt, score, rows.scores[own].tolist(), [next(responses) for _ in own])
                )
            self._observe(task, watched)
        return list(map(self.apply_watch, rows.prompts))

    def watch_replies(self, prompts: Sequence[Prompt], scores: Sequence[float], replies: Sequence[list[int]]) -> None:
        """Show the watch one response to each of these prompts, which are of one data source."""
        triples = zip(prompts, scores, replies, strict=True)
        if watched := [self._as_watched(p, p.oracle.score, [s], [r]) for p, s, r in triples if p.bare is not None]:
            self._observe(prompts[0].task, watched)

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
            own = prompt.oracle
            if prompt.replaced_oracle is not None and own.fault is not None and own.score is not None:
                self._store.remove(prompt.key)  # It no longer earns the full score. One without a score may still.
        faults = [(prompt.replaced_oracle or prompt.oracle).fault for prompt in prompts]
        needs_one = np.array([fault not in (None, Fault.REJECTED) for fault in faults])
        is_one_turn = np.array([not prompt.loop for prompt in prompts])  # A stored response does not show its turns.
        rows = np.flatnonzero(is_success & (needs_one & is_one_turn)[groups.of_row])
        for row, tokens in zip(rows, read_responses(rows) if len(rows) else [], strict=True):
            if tokens[-1] in self._stop_ids:  # A response that the limit cut off would teach the model not to end.
                self._store.put(prompts[groups.of_row[row]].key, tokens)
        return {"orarl/successes_stored": float(len(self._store)), "orarl/successes_forgotten": self._store.forgotten}

    def save(self, folder: Path) -> list[str]:
        """Write the files into the folder of a checkpoint's actor, which goes with that checkpoint, and name them."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).unlink(missing_ok=True)  # An earlier run may have used this folder.
        if self._evidence:
            tasks = {task: asdict(evidence) for task, evidence in self._evidence.items()}
            (folder / WATCH_FILE).write_text(json.dumps({FORMAT_KEY: WATCH_FORMAT, "tasks": tasks}, indent=2) + "\n")
        if self.visits.outcomes:
            self.visits.save(folder / VISITS_FILE)
        if self._store is not None:
            self._store.save(folder / SUCCESSES_FILE)
        return [name for name in _FILES if (folder / name).exists()]

    def load(self, folder: Path) -> None:
        if self._watches and (folder / WATCH_FILE).exists():
            self._evidence = _read_evidence(folder / WATCH_FILE)
        if (folder / VISITS_FILE).exists():
            self.visits = Visits.load(folder / VISITS_FILE)
        if self._store is None:
            return
        if (folder / SUCCESSES_FILE).exists():
            self._store.load(folder / SUCCESSES_FILE)
        logger.info("orarl: resuming with the model's own successes on %d prompts, from %s.", len(self._store), folder)

    def _as_watched(
        self, prompt: Prompt, oracle_score: float | None, scores: Sequence[float], responses: Sequence[list[int]]
    ) -> WatchedGroup:
        """An oracle that was not scored, or was rejected, is taken to earn the top of the range."""
        assert prompt.bare is not None
        lowest, highest = prompt.reward_range
        best = highest if oracle_score is None or oracle_score <= lowest else oracle_score
        width = prompt.range_width
        texts = self.decode(responses)
        rollouts = [Rollout(t, len(r), s / width) for t, r, s in zip(texts, responses, scores, strict=True)]
        return WatchedGroup(Rollout(prompt.bare.source.text, len(prompt.bare.token_ids), best / width), rollouts)

    def _observe(self, task: str, groups: Sequence[WatchedGroup]) -> None:
        withheld = self.withholds(task)
        self._evidence.setdefault(task, Evidence()).add(bare.gather_evidence(groups))
        if withheld and not self.withholds(task):
            self.announce(f"The bare answers of {task} train again, because direct answers earn as much.")
        elif self.withholds(task) and not withheld:
            self.announce(f"The bare answers of {task} are now withheld, because {bare.MODEL_REASONS}.")


def _read_evidence(path: Path) -> dict[str, Evidence]:
    try:
        saved = json.loads(path.read_bytes())
        check_format(path, saved[FORMAT_KEY], WATCH_FORMAT)
        if saved[FORMAT_KEY] == 1:  # It counted any long rollout with some reward, so only its verdict carries over.
            return {task: Evidence(3 <= seen["long"] > seen["total"] / 2) for task, seen in saved["tasks"].items()}
        return {task: Evidence(**seen) for task, seen in saved["tasks"].items()}
    except OraRLError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise OraRLError(f"Cannot read {path}: {error!r}. Remove that file to resume without it.") from None
