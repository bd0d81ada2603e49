"""What a run tells its user: a block before it trains, a line for each step, and a block at its end."""

import shlex
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from orarl.config.run_checks import describe_kept_rows
from orarl.errors import excerpt
from orarl.oracles.oracle import Fault, Oracle
from orarl.training.imitation.host import RunFacts
from orarl.training.rows import Prompt
from orarl.training.run import TrainingRun
from orarl.training.run_record import VALIDATION_SCORE

_PACE_OVER = 20  # steps, from which the time left is estimated
_MOST_SOURCES = 12


class Console:
    def __init__(self, run: TrainingRun, facts: RunFacts) -> None:
        self._run, self._facts = run, facts
        self._ends = deque([time.monotonic()], _PACE_OVER + 1)  # of the latest steps
        self._validations: list[float] = []

    def begin(self, prompts: Sequence[Prompt]) -> None:
        """`prompts` are some of each data source, with their oracles."""
        run, facts = self._run, self._facts
        record, limit = facts.record, run.settings.time.limit
        length = f"{limit:g} seconds" if limit else f"{facts.steps} steps"
        _, rows = describe_kept_rows(run.settings.method, facts.prompts, facts.rollouts, run.uses_oracles)
        if run.uses_oracles and run.settings.sampling.adaptive and not run.settings.imitation.share:
            rows = f"each of a step's {facts.prompts} prompts gets up to {facts.rollouts} rollouts and an oracle"
        saving = f"{facts.folder}, every {facts.saves_every} step(s) and at the end"
        lines = [
            f"Method: {record.method} on {record.model}, for {length}; {rows}",
            *_describe_sources(list(map(run.memory.choose_oracle, prompts))),
            *self._describe_teacher(),
            facts.fast_paths,
            f"Metrics: {record.log or 'in no file, because trainer.logger lacks `file`'}",
            f"Checkpoints: {saving if facts.saves_every > 0 else 'none, because trainer.save_freq is not above 0'}",
        ]
        _print_block("training begins", lines)

    def show_step(self, metrics: Mapping[str, float], step: int) -> None:
        """Take what the host would print of a step or a validation, and print one line."""
        parts = [f"step {step}" if self._run.settings.time.limit else f"step {step}/{self._facts.steps}"]
        if "timing_s/step" in metrics:
            parts += self._describe_training(metrics, step)
        elif "imitation/seconds" in metrics:
            parts += ["imitation", f"{metrics['imitation/rows']:.0f} oracles so far"]
        names = [name for name in metrics if VALIDATION_SCORE.fullmatch(name.removeprefix("imitation/"))]
        if names:
            self._validations.append(fmean(metrics[name] for name in names))
            parts.append(f"validation {self._validations[-1]:.3f}")
        if len(parts) > 1:
            print(" | ".join(parts), flush=True)

    def end(self) -> None:
        lines = list(self._run.memory.news)
        if len(self._validations) > 1:
            lines.append(f"Validation: {self._validations[0]:.3f} at first, and {self._validations[-1]:.3f} at last")
        if log := self._facts.record.log:
            log = str(Path(log).parent) if Path(log).parent == self._facts.folder else log
            lines.append(f"Report on the run with: orarl report {shlex.quote(log)}")
        if self._facts.saves_every > 0:
            folder, out = (shlex.quote(str(path)) for path in (self._facts.folder, self._facts.folder / "model"))
            lines.append(f"Export the model with: orarl export {folder} --out {out}")
        _print_block("training has ended", lines)

    def _describe_teacher(self) -> Iterator[str]:
        objective = self._run.settings.objective
        if objective.teacher_weights:
            terms = ", ".join(f"{key}={weight:g}" for key, weight in objective.teacher_weights.items())
            when = ", with one rollout for each prompt until the student stops gaining" if objective.opd.first else ""
            yield f"Teacher: {objective.teacher.path if objective.loads_teacher else 'served'}, for {terms}{when}"

    def _describe_training(self, metrics: Mapping[str, float], step: int) -> Iterator[str]:
        objective, limit = self._run.settings.objective, self._run.settings.time.limit
        if "critic/score/mean" in metrics:
            yield "RL" if objective.opd.task_weight and "opd/lr" not in metrics else "distillation"
            yield f"reward {metrics['critic/score/mean']:.3f}"
            yield f"length {metrics['response_length/mean']:.0f}"
            if "orarl/groups" in metrics:
                yield f"oracles {metrics['orarl/oracle_rows_forced']:.0f}/{metrics['orarl/groups']:.0f}"
            if "opd/advantage_mean" in metrics:
                yield f"KL to the teacher {-metrics['opd/advantage_mean']:.3f}"
        else:
            yield "SFT"
            yield f"loss {metrics.get('imitation/nll', float('nan')):.3f}"
            yield f"oracles {metrics['imitation/rows']:.0f}"
        yield f"{metrics['timing_s/step']:.1f} s"
        if len(self._ends) == 1:  # The time before a launch's first step says nothing of its pace.
            self._ends[0] = time.monotonic() - metrics["timing_s/step"]
        self._ends.append(time.monotonic())
        left = (self._facts.steps - step) * (self._ends[-1] - self._ends[0]) / (len(self._ends) - 1)
        if limit:
            left = min(left, max(limit - self._run.clock.seconds, 0))
        yield f"{timedelta(seconds=round(left))} left"


def _describe_sources(prompts: Sequence[Prompt]) -> Iterator[str]:
    by_source: dict[str, list[Oracle]] = defaultdict(list)
    for prompt in prompts:
        by_source[prompt.task].append(prompt.oracle)
    # If there are many, those whose oracles train least are shown.
    ranked = sorted(by_source.items(), key=lambda item: fmean(oracle.fault is None for oracle in item[1]))
    for source, oracles in ranked[:_MOST_SOURCES]:
        usable = [oracle for oracle in oracles if oracle.fault is None]
        line = f"Oracles of {source}: {len(usable)} of {len(oracles)} checked will train"
        if usable:
            line += f", such as {excerpt(usable[0].source.text, 100)}, from {usable[0].source.origin}"
        for fault, count in Counter(oracle.fault for oracle in oracles if oracle.fault is not None).items():
            example = next(oracle for oracle in oracles if oracle.fault is fault)
            is_withheld = fault is Fault.BARE
            line += f"; {count} withheld, because {example.reason}" if is_withheld else f"; {count} unusable: {example}"
        yield line
    if len(ranked) > _MOST_SOURCES:
        yield f"Oracles of {len(ranked) - _MOST_SOURCES} more data sources: at least as large a share will train"


def _print_block(title: str, lines: Sequence[str]) -> None:
    """Print to the stream that has the lines of the steps, so that they keep their order."""
    print("\n".join([f" orarl: {title} ".center(100, "="), *lines, "=" * 100]), flush=True)
