"""The imitation of `+orarl=auto`: measure, imitate, measure again, and keep the result only if it helps."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from orarl.config import EPS
from orarl.errors import OraRLError
from orarl.oracles.bare import HARMFUL, NEEDLESS, is_far_longer
from orarl.training.demonstration_stream import EncodedDemonstration
from orarl.training.imitation.checkpoints import Checkpoints, Progress
from orarl.training.imitation.evidence import FEWEST_HELD_BACK, Source, hold_back, judge, mean_score
from orarl.training.imitation.host import Host, Reply
from orarl.training.imitation.oracle_rows import OracleRows, OracleStream, read_oracles
from orarl.training.imitation.schedule import default_batch_size, default_rate, shape_rate
from orarl.training.imitation.worker import StageWorker
from orarl.training.prompt_builder import PromptBuilder
from orarl.training.rows import Prompt
from orarl.training.run import TrainingRun

logger = logging.getLogger(__name__)

Update = Callable[[Sequence[EncodedDemonstration], int, float], dict[str, float]]

_TOKENS = "imitation/sampled_tokens"
_MOST_TIME = 0.85  # of a run's time limit
_NEAR = 0.1  # A response succeeds if it falls short of its oracle by at most this share of the oracle's reward.
_MUCH = 0.2  # of the reward range. A model that earns less is not measured on the way.
_CHECK_EVERY = 3  # times the held-back rows. A check costs a third of training on them, so about a tenth of the stage.
_LAST_CHECK = 0.8  # Beyond this share of the allowance, the rate is low and the end is near in any case.
_FEWEST_UPDATES_BETWEEN_CHECKS = 8


class Trial:
    def __init__(
        self, run: TrainingRun, builder: PromptBuilder, host: Host, checkpoints: Checkpoints, update: Update
    ) -> None:
        self._run, self._builder, self._host, self._checkpoints, self._update = run, builder, host, checkpoints, update
        self._rows_per_step = host.facts.prompts * host.facts.rollouts
        self._most_rows = host.facts.steps * self._rows_per_step
        self._source_of = host.list_sources()
        self._held_back: list[EncodedDemonstration] = []  # the usable oracles of the imitated sources

    def run(self) -> str:
        """Return why nothing was imitated, or empty text."""
        record = self._checkpoints.record
        if record.progress is None:
            if isinstance(begun := self._measure_start(), str):
                return begun
            record.progress = begun
            self._host.call(StageWorker.keep_start)
        else:
            self._resume(record.progress)
        progress = record.progress
        self._imitate(progress)
        self._conclude(progress)
        return "" if progress.updates else "no usable oracle is left beside those of the held-back prompts"

    def _measure_start(self) -> Progress | str:
        host, sizes = self._host, Counter(self._source_of)
        if max(sizes.values()) < 2 * FEWEST_HELD_BACK:
            return f"no data source has the {2 * FEWEST_HELD_BACK} samples that it takes to hold some back"
        chosen = hold_back(self._source_of, self._most_rows, host.facts.seed)
        oracles = {name: self._read_oracles(numbers) for name, numbers in chosen.items()}
        if not any(found.usable for found in oracles.values()):
            return "the held-back prompts have no usable oracle"
        sources = {}
        for name, replies in self._answer(chosen).items():
            source = sources[name] = self._describe(chosen[name], oracles[name], replies)
            if sizes[name] < 2 * FEWEST_HELD_BACK:
                source.left_out_because = source.left_out_because or "it has too few samples"
            outcome = f"not imitated, because {source.left_out_because}" if source.left_out_because else "imitated"
            start = self._run.unlogged[f"imitation/{name}/score_before"] = mean_score(source.before)
            sentence = f"{name} scores {start:.3f} on {len(replies)} held-back prompts, and is {outcome}."
            self._run.memory.announce(sentence, logging.INFO)
            if not source.left_out_because:
                self._held_back += self._still_usable(oracles[name])
        if not self._held_back:
            return "no data source needs it"
        return Progress(len(self._source_of), sources)

    def _resume(self, progress: Progress) -> None:
        if progress.samples != len(self._source_of):
            raise OraRLError(
                f"The first stage began on {progress.samples} samples, and the data now has {len(self._source_of)}. "
                "Resume with the same data, or give this run another folder for its checkpoints."
            )
        for source in progress.sources.values():
            if not source.left_out_because:
                self._held_back += self._read_oracles(source.held_back).usable

    def _describe(self, numbers: list[int], oracles: OracleRows, replies: Sequence[Reply | None]) -> Source:
        """Decide whether to imitate a source. The watch sees the replies first, since afterwards they show nothing."""
        memory, prompts = self._run.memory, oracles.prompts
        source = Source(numbers, [None if reply is None else reply.score for reply in replies])
        lowest = prompts[0].reward_range[0]
        scored = [(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True) if reply is not None]
        if not scored:
            raise OraRLError(f"Every response to {prompts[0].task} failed. Their errors are logged above.")
        source.width = prompts[0].range_width
        source.has_much_to_lose = mean_score(source.before) >= lowest + _MUCH * source.width
        memory.watch_replies([p for p, _ in scored], [r.score for _, r in scored], [r.tokens for _, r in scored])
        usable = [(prompt, reply) for prompt, reply in scored if memory.apply_watch(prompt).has_oracle]
        if not usable:
            is_withheld = memory.withholds(prompts[0].task)
            source.left_out_because = (
                "the model reasons, and its oracles are bare" if is_withheld else "it has no oracle"
            )
        elif fmean(_succeeds(prompt, reply.score) for prompt, reply in usable) > 0.5:
            source.left_out_because = memory.set_aside[prompts[0].task] = NEEDLESS
        bare = [(prompt, reply) for prompt, reply in usable if prompt.bare is not None]
        source.is_bare = 2 * len(bare) > len(usable)
        long = {
            number: (prompt, reply)
            for number, prompt, reply in zip(numbers, prompts, replies, strict=True)
            if (prompt, reply) in bare and reply and is_far_longer(len(reply.tokens), len(prompt.oracle.token_ids))
        }
        if source.is_bare and math.isfinite(lowest) and 2 * len(long) > len(bare) and self._may_reason(long):
            commonest = max(Counter(prompt.oracle.source.text for prompt, _ in bare).values())
            source.guess = lowest + source.width * commonest / len(bare)
        return source

    def _may_reason(self, long: dict[int, tuple[Prompt, Reply]]) -> bool:
        """Return whether the reward function would pay for these responses in full, had they ended in the oracle."""
        joined = {n: self._builder.put_before_oracle(prompt, reply.tokens) for n, (prompt, reply) in long.items()}
        numbers = [number for number, prompt in joined.items() if prompt.has_oracle][:FEWEST_HELD_BACK]
        replayed = self._host.replay(self._host.read(numbers), [joined[n] for n in numbers]) if numbers else []
        pairs = zip(numbers, replayed, strict=True)
        paid = sum(isinstance(score, float) and score >= long[n][0].oracle.rank - EPS for n, (score, _) in pairs)
        return 2 * paid > len(numbers)

    def _imitate(self, progress: Progress) -> None:
        clock, settings, facts = self._run.clock, self._run.settings.imitation, self._host.facts
        imitated = {name for name, source in progress.sources.items() if not source.left_out_because}
        held_back = {number for source in progress.sources.values() for number in source.held_back}
        numbers = [n for n, name in enumerate(self._source_of) if name in imitated and n not in held_back]
        stream = OracleStream(self._read_oracles, facts.seed, numbers, self._held_back, progress.position)
        rate = settings.lr or default_rate(facts.model_config, facts.uses_lora)
        size = settings.batch_size or default_batch_size(len(numbers), facts.ranks)
        logger.info(
            "orarl: imitating the oracles of %d samples, %d at a time, at a rate of %.2g.", len(numbers), size, rate
        )

        while not progress.is_over and (used := self._used(progress)) < 1:
            if not (rows := stream.take(min(size, self._most_rows - progress.rows))):
                return
            self._update(rows, progress.updates, rate * progress.plateau.factor * shape_rate(progress.updates, used))
            before, progress.position = progress.rows, stream.position
            progress.rows += len(rows)
            progress.updates += 1
            gap = max(_CHECK_EVERY * len(self._held_back), _FEWEST_UPDATES_BETWEEN_CHECKS * size, progress.rows // 8)
            if progress.rows - progress.checked_at >= gap and used < _LAST_CHECK:
                self._check(progress, used)
            if self._has_passed(facts.saves_every, before, progress.rows):
                self._checkpoints.save_stage(f"update-{progress.updates}")
            if clock.is_validation_due() or self._has_passed(facts.validates_every, before, progress.rows):
                self._validate(progress)

    def _check(self, progress: Progress, used: float) -> None:
        progress.checked_at, loss = progress.rows, self._measure_loss()
        progress.plateau.observe(loss)
        logger.info("orarl: after %d imitated rows, the held-back oracles' loss is %.4g.", progress.rows, loss)
        if not progress.is_over and progress.lookout.is_due(progress.sources, used):
            self._measure_again(progress.sources)
            logger.info("orarl: the held-back scores so far: %s.", _describe_changes(progress.sources))
            progress.lookout.observe(progress.sources, used)

    def _measure_again(self, sources: dict[str, Source]) -> None:
        for name, replies in self._answer({name: source.held_back for name, source in sources.items()}).items():
            sources[name].after = [None if reply is None else reply.score for reply in replies]
            self._run.unlogged[f"imitation/{name}/score_after"] = mean_score(sources[name].after)

    def _conclude(self, progress: Progress) -> None:
        host, memory, sources = self._host, self._run.memory, progress.sources
        if not progress.updates:
            host.call(StageWorker.begin_rl, False)
            return
        if not progress.lookout.gives_up:
            self._measure_again(sources)
        verdict = judge(sources)
        result = f"Imitating {progress.rows} rows changed the held-back scores: {_describe_changes(sources)}."
        if verdict.reason:
            host.call(StageWorker.restore_start)
            memory.announce(f"{result} The starting weights are restored, because {verdict.reason}.")
            memory.set_aside |= dict.fromkeys(verdict.at_fault, HARMFUL)
            had_its_chance = progress.plateau.is_reached or progress.rows >= len(self._source_of)
            for name, source in sources.items():
                if had_its_chance and not source.left_out_because and source.only_guesses:
                    memory.presume_reasoning(name)  # The model cannot answer directly, so it needs its long responses.
        else:
            memory.announce(f"{result} RL goes on from the imitated model.", logging.INFO)
        self._run.unlogged |= {"imitation/kept": float(not verdict.reason), "imitation/rows": progress.rows}
        self._checkpoints.begin_rl(is_kept=not verdict.reason)
        if host.facts.saves_every > 0:
            self._checkpoints.save_stage("end")

    def _used(self, progress: Progress) -> float:
        """Return the share of the stage's allowance that is used, in rows or in time."""
        return max(progress.rows / self._most_rows, self._run.clock.used / _MOST_TIME)

    def _has_passed(self, every: int, before: int, after: int) -> bool:
        """Return whether the rows have passed a multiple of `every` steps. A step counts as its number of rollouts."""
        rows = every * self._rows_per_step
        return every > 0 and after // rows > before // rows

    def _validate(self, progress: Progress) -> None:
        """Log the user's validation for the curves. It decides nothing."""
        with self._run.clock.paused():
            metrics = {f"imitation/{name}": value for name, value in self._host.validate(is_step=False).items()}
        self._host.log(metrics | {"imitation/seconds": self._run.clock.seconds, "imitation/rows": progress.rows})

    def _read_oracles(self, numbers: Sequence[int]) -> OracleRows:
        return read_oracles(self._host, self._builder, self._run.ledger, self._host.read(numbers))

    def _still_usable(self, oracles: OracleRows) -> list[EncodedDemonstration]:
        pairs = zip(map(self._run.memory.apply_watch, oracles.prompts), oracles.rows, strict=True)
        return [row for prompt, row in pairs if row is not None and prompt.has_oracle]

    def _answer(self, chosen: dict[str, list[int]]) -> dict[str, list[Reply | None]]:
        """Sample all sources together, so that none waits for another's longest response."""
        replies = self._host.answer(self._host.read([n for numbers in chosen.values() for n in numbers]))
        tokens = sum(len(reply.tokens) for reply in replies if reply is not None)
        self._run.unlogged[_TOKENS] = self._run.unlogged.get(_TOKENS, 0) + tokens
        remaining = iter(replies)
        return {name: [next(remaining) for _ in numbers] for name, numbers in chosen.items()}

    def _measure_loss(self) -> float:
        size = self._rows_per_step if all(row.media is None for row in self._held_back) else self._host.facts.prompts
        parts = [self._held_back[start : start + size] for start in range(0, len(self._held_back), size)]
        total, tokens = np.sum([self._host.call(StageWorker.measure, part) for part in parts], axis=0)
        return float(total / tokens)


def _describe_changes(sources: dict[str, Source]) -> str:
    return "; ".join(f"{name} {mean_score(s.before):.3f} to {mean_score(s.after):.3f}" for name, s in sources.items())


def _succeeds(prompt: Prompt, score: float) -> bool:
    lowest, oracle = prompt.reward_range[0], prompt.oracle.rank
    return score >= oracle - (_NEAR * (oracle - lowest) if math.isfinite(lowest) else 0)
