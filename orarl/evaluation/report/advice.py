"""What the logs suggest that the user try."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from orarl.evaluation.report.series import Series, find_baseline

_FAULTS = {
    "missing": "have no oracle. `orarl data check` lists them.",
    "too_long": "have an oracle over the limit. Raise `data.max_response_length`.",
    "rejected": "have an oracle that the reward function rejects. `orarl data check` lists them.",
    "beaten": "have a rollout that beats their oracle. Check the annotations, and whether the reward can be gamed.",
}


def advise(series: Sequence[Series]) -> list[str]:
    """Sentences, with settings between backticks."""
    by_text: dict[str, list[str]] = {}
    for own in series:
        for text in _about(own):
            by_text.setdefault(text, []).append(own.name)
    return [*_compare(series), *(f"{', '.join(names)}: {text}" for text, names in by_text.items())]


def _compare(series: Sequence[Series]) -> Iterator[str]:
    scored, baseline = [own for own in series if own.finals], find_baseline(series)
    if len(scored) > 1 and min(len(own.finals) for own in scored) < 3:
        yield "With fewer than three seeds, a difference between these runs may be chance."
    elif baseline is not None:
        low, high, verdicts = min(baseline.finals), max(baseline.finals), dict[str, list[str]]()
        for own in (own for own in scored if own is not baseline):
            verdict = "Ahead of" if min(own.finals) > high else "Behind" if max(own.finals) < low else ""
            text = f"{verdict} GRPO in every seed" if verdict else "Within the spread of GRPO's seeds"
            verdicts.setdefault(text, []).append(own.name)
        yield from (f"{text}: {'; '.join(names)}." for text, names in verdicts.items())
    if len({max(run.steps) for own in series for run in own.runs if run.steps}) > 1:
        yield "These runs end at different steps, so their last scores are not alike."


def _about(own: Series) -> Iterator[str]:
    failed, has_oracles = own.mean("groups/all_failed_fraction") or 0, own.mean("orarl/groups") is not None
    is_orarl = own.mean("orarl/oracle_gap_weight_mean") is not None
    if failed > 0.5 and is_orarl and not own.mean("groups/oracle_boost"):
        yield "every rollout fails in most groups, and there the oracle's advantage is small. Try `+orarl=sparse`."
    elif failed > 0.5 and not has_oracles:
        yield "every rollout fails in most groups, which then teach GRPO nothing. Try `+orarl=sparse`."
    for fault, fix in _FAULTS.items():
        if (own.share(f"orarl/oracles_{fault}", "orarl/groups") or 0) > 0.05:
            yield f"over 5% of the groups {fix}"
    if own.total("orarl/reward_out_of_range_fraction"):
        yield "some scores lie outside `algorithm.orarl.reward_range`. Set it to the reward function's own."
    if (own.mean("response_length/clip_ratio") or 0) > 0.5:
        yield "most responses reach the length limit. Consider a larger `data.max_response_length`."
    if own.total("guards/skipped_updates"):
        yield "updates were skipped because they were not finite. verl's log names the samples."
    if own.runs and not own.finals:
        yield "no validation follows training. Set `trainer.test_freq`: the sampled reward is no held-out score."
    curves = [list(curve.values()) for _, curve in own.curves(lambda run: run.validation)]
    if curves and fmean(max(curve) - curve[-1] for curve in curves) > 0.1 * max(fmean(map(max, curves)), 0.5):
        yield "the validation score ends well below its peak. Try a lower learning rate, or fewer steps."
    if (own.share("timing_s/old_log_prob", "timing_s/step") or 0) > 0.15 and own.method != "sft":
        yield "the old log-prob pass takes over 15% of a step. One update a batch skips it; GRPO needs `+orarl=fast`."
