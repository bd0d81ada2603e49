"""Turns what the logs show into advice."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean

from orarl.toolkit.report.logs import Run
from orarl.toolkit.report.series import Series, find_baseline

_VITAL = re.compile(r"\Aval-core/|grad_norm\Z|loss\Z|\Acritic/(?:score|rewards)/mean\Z")
FAULTS = {
    "missing": "have no oracle. `orarl data check` lists them.",
    "too_long": "have an oracle over the limit. Raise `data.max_response_length`.",
    "rejected": "have an oracle that the reward function rejects. `orarl data check` lists them.",
    "beaten": "have a rollout that beats their oracle. Check the annotations, and whether the reward can be gamed.",
}


def advise(all_series: Sequence[Series]) -> list[str]:
    """Return sentences of advice, in which settings stand between backticks."""
    by_text: dict[str, list[str]] = {}
    for series in all_series:
        for text in _about(series):
            by_text.setdefault(text, []).append(series.name)
    return [*_compare(all_series), *(f"{', '.join(names)}: {text}" for text, names in by_text.items())]


def _compare(all_series: Sequence[Series]) -> Iterator[str]:
    scored = [series for series in all_series if series.finals]
    baseline = find_baseline(all_series)
    if len(scored) > 1 and min(len(series.finals) for series in scored) < 3:
        yield "With fewer than three seeds, a difference between these runs may be chance."
    elif baseline is not None:
        verdicts: dict[str, list[str]] = {}
        for series in scored:
            if series is not baseline:
                verdicts.setdefault(_verdict(series.finals, baseline.finals), []).append(series.name)
        yield from (f"{text}: {'; '.join(names)}." for text, names in verdicts.items())
    if len({max(run.steps) for series in all_series for run in series.runs if run.steps}) > 1:
        yield "These runs end at different steps, so their last scores cannot be compared."


def _verdict(scores: Sequence[float], grpo_scores: Sequence[float]) -> str:
    if min(scores) > max(grpo_scores):
        return "Ahead of GRPO in every seed"
    if max(scores) < min(grpo_scores):
        return "Behind GRPO in every seed"
    return "Within the spread of GRPO's seeds"


def _first_not_finite(run: Run) -> str | None:
    """Describe the first score, loss or gradient that was not finite. Other metrics may be NaN in a sound run."""
    for step, names in sorted(run.not_finite.items()):
        if vital := [name for name in names if _VITAL.search(name)]:
            return f"at step {step}, {', '.join(f'`{name}`' for name in vital[:3])} became NaN or infinite."
    return None


def _about(series: Series) -> Iterator[str]:
    failed = series.mean("groups/all_failed_fraction") or 0
    has_oracles = series.mean("orarl/groups") is not None
    is_orarl = series.mean("orarl/oracle_gap_weight_mean") is not None
    if failed > 0.5 and is_orarl and not series.mean("groups/oracle_boost"):
        yield "every rollout fails in most groups, and there the oracle's advantage is small. Try `+orarl=auto`."
    elif failed > 0.5 and not has_oracles and series.mean("opd/advantage_mean") is None:
        yield "every rollout fails in most groups, which then teach GRPO nothing. Try `+orarl=auto`."
    for fault, fix in FAULTS.items():
        if (series.share(f"orarl/oracles_{fault}", "orarl/groups") or 0) > 0.05:
            yield f"over 5% of the groups {fix}"
    if series.total("orarl/oracles_bare"):
        yield (
            "some oracles were withheld (`orarl/oracles_bare`), because they are bare answers and the model reasons. "
            "Worked solutions can come from `orarl teacher generate`, or from the model itself under `+orarl=auto`."
        )
    if series.total("orarl/reward_out_of_range_fraction"):
        yield "some scores lie outside `algorithm.orarl.reward_range`. Set it to the reward function's own."
    if (series.mean("response_length/clip_ratio") or 0) > 0.5:
        yield "most responses reach the length limit. Consider a larger `data.max_response_length`."
    if series.total("guards/skipped_updates"):
        yield "updates were skipped because they were not finite. verl's log names the samples."
    for run in series.runs:
        if broken := _first_not_finite(run):
            yield f"{broken} Resume from an earlier checkpoint with a lower learning rate, and check the rewards."
            break
    if any(run.after is not None and run.last_validation != max(run.steps) for run in series.runs):
        yield "training went on after the last validation, so that score is not the final model's."
    if series.runs and all(run.last_validation is None for run in series.runs):
        yield "no validation follows training. Set `trainer.test_freq`: the sampled reward is no held-out score."
    curves = [list(curve.values()) for _, curve in series.curves(lambda run: run.validation)]
    if curves and fmean(max(curve) - curve[-1] for curve in curves) > 0.1 * max(fmean(map(max, curves)), 0.5):
        yield "the validation score ends well below its peak. Try a lower learning rate, or fewer steps."
    if (series.share("timing_s/old_log_prob", "timing_s/step") or 0) > 0.15:
        yield "the old log-prob pass takes over 15% of a step. The plugin skips most of it; GRPO needs `+orarl=fast`."
