"""Compares five methods on the learning tasks, through `orarl compare` and verl's own command, on the CPU.

    python benchmarks/learning.py [TASK ...]   trains
    python benchmarks/learning.py report       prints the tables, and draws the curves

The lengths and rates come from tuning.py, and the results are measured on test data. They go to outputs/learning. After
an interruption, the same command keeps the finished runs.
"""

import json
import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from comparing import run_comparison
from hardware import describe_cpu
from learning_inputs import OUT, SETTINGS, TASKS, write_inputs

from orarl.cli.terminal import show, table
from orarl.evaluation.report.intervals import estimate_lead, estimate_mean
from orarl.evaluation.report.logs import find_runs
from orarl.evaluation.report.plots import STEPS, TOKENS, add_legend, as_svg, canvas, draw_curves
from orarl.evaluation.report.series import Series, group_runs
from orarl.evaluation.report.tables import tabulate_results, tabulate_tokens
from orarl.integrations.launch.local_run import quote

HERE = Path(__file__).resolve().parent
RUNS = OUT / "verl"
BASELINES = ("grpo", "sft", "sft_grpo")
METHODS = (*BASELINES, "orarl", "auto")
VALIDATIONS = 4  # in each run, after the one at its start


def train(name: str) -> None:
    task, chosen = TASKS[name], json.loads(SETTINGS.read_text())[name]
    folder, model = write_inputs(name)
    settings = {
        "actor_rollout_ref.model.path": quote(model),
        "data.train_files": quote(folder / "train.parquet"),
        "data.val_files": quote(folder / "validation.parquet"),
        "data.train_batch_size": task.prompts_per_step,
        "data.max_response_length": task.response_tokens,
        "reward.custom_reward_function.path": quote(HERE / "toy_tasks.py"),
        "trainer.total_training_steps": chosen["steps"],
        "trainer.test_freq": chosen["steps"] // VALIDATIONS,
    }
    flags = ["--out", str(RUNS / name), "--methods", ",".join(METHODS), "--test", str(folder / "test.parquet")]
    flags += ["--lrs", ",".join(f"{method}={chosen['rates'][method]}" for method in METHODS)]
    if not task.is_pretrained:  # Sharing a prompt of ten tokens costs more than it saves, and the gradient is the same.
        settings["++algorithm.orarl.speed.shared_prompt"] = "false"
    # The fast paths give GRPO the same gradient, and a pretrained model is too slow without them.
    run_comparison(flags, "[cpu,fast]" if task.is_pretrained else "cpu", settings)


def report() -> None:
    results = {name: group_runs(find_runs([RUNS / name])) for name in TASKS if (RUNS / name).exists()}
    show([describe_cpu()])
    for name, all_series in results.items():
        show(["", TASKS[name].title, *table(*tabulate_results(all_series)), *table(*tabulate_tokens(all_series))])
    show(["", *compare_with_baselines({name: {s.method: s.finals for s in results[name]} for name in results})])
    (RUNS / "learning.svg").write_bytes(plot(results))
    show([f"Wrote {RUNS / 'learning.svg'}."])


def compare_with_baselines(finals: Mapping[str, Mapping[str | None, list[float]]]) -> list[str]:
    """Describe the lead of `auto` over each task's best baseline, and over each baseline in the mean over tasks."""
    lines = []
    for name, of_task in finals.items():
        best = max(BASELINES, key=lambda method: fmean(of_task[method]))
        lines.append(f"{name}, auto against {best}: {estimate_lead(of_task['auto'], of_task[best]).describe('+.3f')}")
    means = {
        method: [fmean(seed) for seed in zip(*(f[method] for f in finals.values()), strict=True)] for method in METHODS
    }
    for method, of_seeds in means.items():
        lead = estimate_lead(means["auto"], of_seeds).describe("+.3f")
        lines.append(f"Mean over the tasks, {method}: {estimate_mean(of_seeds).describe()}; auto leads by {lead}")
    return lines


def plot(results: Mapping[str, Sequence[Series]]) -> bytes:
    with canvas(2.9 * len(results), 5.4) as figure:
        figure.set_facecolor("white")
        grid = figure.subplots(2, len(results), sharey=True, squeeze=False)
        for column, (name, with_variants) in zip(grid.T, results.items(), strict=True):
            all_series = [series for series in with_variants if series.method in METHODS]
            column[0].set_title(TASKS[name].title, fontsize=10)
            lines = draw_curves(column[0], all_series, lambda run: run.validation, "", STEPS)
            sampling = [series for series in all_series if series.method != "sft"]
            draw_curves(column[1], sampling, lambda run: run.validation, "", TOKENS)
            column[1].ticklabel_format(axis="x", scilimits=(3, 3))
        figure.supylabel("Test reward", fontsize=10)
        add_legend(figure, {name.partition(",")[0]: line for name, line in lines.items()}, columns=len(lines))
        return as_svg(figure)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["report"]:
            report()
        case names if set(names) <= set(TASKS):
            logging.getLogger("orarl").setLevel(logging.ERROR)
            for name in names or TASKS:
                train(name)
        case _:
            sys.exit(f"{__doc__}\nThe tasks are {', '.join(TASKS)}.")
