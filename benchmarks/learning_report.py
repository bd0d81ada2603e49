"""Prints the tables of the learning benchmark from results/learning.json, and draws docs/learning.svg.

    python benchmarks/learning_report.py

A lead is paired: both methods answer the same test prompts, with the same seeds. Its 95% interval is a bootstrap
that draws the prompts and the seeds afresh. With one seed it thus covers only the choice of the prompts.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from learning_inputs import TASKS
from numpy.typing import NDArray
from stored_results import LEARNING

from orarl.cli.terminal import show, table
from orarl.toolkit.report.plots import add_legend, as_svg, canvas

Runs = Mapping[str, Mapping[str, Any]]  # by method and seed

WITH_ORACLES = ("banking77", "xquad", "svamp")
TITLES = {"grpo": "GRPO", "sft": "SFT", "sft_grpo": "SFT then GRPO", "auto": "auto"}
BASELINES = ("grpo", "sft", "sft_grpo")
_COLOURS = {"grpo": "#555555", "sft": "#cc79a7", "sft_grpo": "#e69f00", "auto": "#332288"}
_DRAWS = 10_000


def read_scores(runs: Runs, method: str) -> NDArray[np.float64]:
    """Return (seeds, prompts), for the seeds that every method of the task has finished."""
    seeds = sorted(set.intersection(*(set(of_method) for of_method in runs.values())))
    return np.array([runs[method][seed]["by_prompt"] for seed in seeds])


def describe_lead(tasks: Sequence[Runs], baseline: str) -> str:
    """Return the lead of `auto` in the mean over these tasks."""
    rng, leads, draws = np.random.default_rng(0), [], []
    for runs in tasks:
        gaps = read_scores(runs, "auto") - read_scores(runs, baseline)
        seeds, prompts = (rng.multinomial(count, np.full(count, 1 / count), _DRAWS) / count for count in gaps.shape)
        leads.append(gaps.mean())
        draws.append(((seeds @ gaps) * prompts).sum(1))
    return f"{np.mean(leads):+.3f} \u00b1 {1.96 * np.mean(draws, axis=0).std():.3f}"


def mean_curve(seeds: Mapping[str, Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the first seed's seconds, and the mean reward at each. Any other seed's time is scaled to that."""
    seconds = np.array(next(iter(seeds.values()))["seconds"])
    curves = [
        np.interp(seconds / seconds[-1] * run["seconds"][-1], run["seconds"], run["rewards"]) for run in seeds.values()
    ]
    return seconds, np.mean(curves, axis=0)


def describe_reaching(runs: Runs) -> str:
    """Return the share of GRPO's time after which a validation of `auto` first has GRPO's last reward."""
    (seconds, rewards), (grpo_seconds, grpo_rewards) = mean_curve(runs["auto"]), mean_curve(runs["grpo"])
    reached = seconds[rewards >= grpo_rewards[-1]]
    return f"{reached[0] / grpo_seconds[-1]:.0%}" if len(reached) else "not reached"


def tabulate(compared: Mapping[str, Runs]) -> list[str]:
    header = ["Task", "Seeds", "Start", *TITLES.values(), *(f"Lead over {TITLES[name]}" for name in BASELINES)]
    rows = []
    groups = [(TASKS[name].title, [runs]) for name, runs in compared.items()]
    if public := [compared[name] for name in WITH_ORACLES if name in compared]:
        groups.append((f"Mean of {len(public)} public tasks with oracles", public))
    for title, tasks in groups:
        start = np.mean([mean_curve(runs["auto"])[1][0] for runs in tasks])
        finals = [np.mean([read_scores(runs, method).mean() for runs in tasks]) for method in TITLES]
        seeds = min(len(read_scores(runs, "auto")) for runs in tasks)
        leads = [describe_lead(tasks, baseline) for baseline in BASELINES]
        reaching = describe_reaching(tasks[0]) if len(tasks) == 1 else ""
        rows.append([title, str(seeds), *(f"{value:.3f}" for value in (start, *finals)), *leads, reaching])
    return list(table([*header, "Time to GRPO's last"], rows))


def plot(compared: Mapping[str, Runs]) -> bytes:
    with canvas(max(3.2 * len(compared), 5), 3.3) as figure:
        figure.set_facecolor("white")
        for axes, (name, runs) in zip(
            figure.subplots(1, len(compared), squeeze=False)[0], compared.items(), strict=True
        ):
            lines = {TITLES[m]: axes.plot(*mean_curve(runs[m]), ".-", color=_COLOURS[m])[0] for m in TITLES}
            axes.set(title=TASKS[name].title, xlabel="Seconds of training", ylim=(0, None))
            axes.grid(axis="y")
        figure.supylabel("Test reward", fontsize=10)
        add_legend(figure, lines, columns=len(lines))
        return as_svg(figure)


def main() -> None:
    results = LEARNING.read()
    for name, task in TASKS.items():
        if name in results and "grpo" in results.get(task.grpo_of, {}):
            results[name]["grpo"] = results[task.grpo_of]["grpo"]
    compared = {name: results[name] for name in TASKS if results.get(name, {}).keys() == TITLES.keys()}
    show(tabulate(compared))
    for name in TASKS:
        if name in results and not TASKS[name].seconds:
            finals = read_scores(results[name], "auto").mean(1)
            show([f"{TASKS[name].title}: auto ends at {finals.mean():.3f}, in the mean of {len(finals)} seed(s)."])
    Path(__file__).parents[1].joinpath("docs/learning.svg").write_bytes(plot(compared))


if __name__ == "__main__":
    main()
