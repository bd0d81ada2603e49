"""Compares the methods through `orarl compare`, on the CPU.

    python benchmarks/learning.py span|sorting|demo [options of orarl compare] [KEY=VALUE ...]
    python benchmarks/learning.py plot

`span` and `sorting` train a two-layer model that supervised training has brought part of the way. `demo` is the task
and the model of `orarl demo`. Results go to outputs/learning, and `plot` draws them as docs/learning.svg.
"""

import random
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas
import torch
from hardware import describe_cpu
from small_model import make_model, make_tokenizer
from toy_tasks import TASKS, WORDS, Example, compute_score

from orarl.cli.demo import RECIPE, fetch_model
from orarl.cli.demo_data import write_demo_data
from orarl.cli.terminal import show, table
from orarl.evaluation.report.logs import find_runs
from orarl.evaluation.report.page import write_report
from orarl.evaluation.report.plots import STEPS, add_legend, as_svg, canvas, draw_curves
from orarl.evaluation.report.series import group_runs
from orarl.evaluation.report.tables import tabulate_results
from orarl.integrations.launch.local_ray import local_ray_environment
from orarl.integrations.launch.local_run import parse_overrides, quote

HERE, OUT = Path(__file__).resolve().parent, Path("outputs/learning").resolve()
SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
WARM_UP_TO = {"span": 0.45, "sorting": 0.4}  # the greedy reward, on training examples
HELD_OUT, TRAIN = 256, 1024
TOY_RECIPE = (
    "+orarl=cpu",
    f"reward.custom_reward_function.path={quote(HERE / 'toy_tasks.py')}",
    "data.train_batch_size=8",
    "data.max_prompt_length=16",
    "data.max_response_length=6",
    "actor_rollout_ref.rollout.n=8",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=256",
    "actor_rollout_ref.actor.ppo_mini_batch_size=8",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=256",
    "trainer.use_v1=false",  # fewer processes to start
    "trainer.logger=[file]",
)
# GRPO and OraRL get the best of several learning rates. The methods that train hard on the annotations share one.
_SWEEP, _RATE = ("--lrs", "2e-5,1e-4,5e-4"), ("--lrs", "5e-4")
_SHORT = ("trainer.total_training_steps=48", "trainer.test_freq=16")
_LONG = ("trainer.total_training_steps=120", "trainer.test_freq=40")
COMPARISONS: dict[str, list[tuple[str, ...]]] = {
    "span": [("--methods", "boosted,sft", *_RATE, *_SHORT), ("--methods", "grpo,orarl", *_SWEEP, *_SHORT)],
    "sorting": [
        ("--methods", "boosted,sft", *_RATE, *_LONG),
        ("--methods", "grpo", *_SWEEP, *_LONG),
        ("--methods", "orarl", "--lrs", "2e-5,1e-4", *_LONG),
    ],
    "demo": [("--methods", "grpo,orarl")],
}


def write_toy(task: str, folder: Path) -> None:
    rng, examples = random.Random(0), dict[str, str]()
    while len(examples) < HELD_OUT + TRAIN:
        examples.update([TASKS[task](rng)])
    held_out, train = list(examples.items())[:HELD_OUT], list(examples.items())[HELD_OUT:]
    tokenizer = make_tokenizer(WORDS)
    warm_up(task, tokenizer, train).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, part in (("held_out", held_out), ("train", train)):
        rows = [
            {
                "data_source": task,
                "prompt": [{"role": "user", "content": question}],
                "reward_model": {"ground_truth": answer},
            }
            for question, answer in part
        ]
        pandas.DataFrame(rows).to_parquet(folder / f"{name}.parquet")


def warm_up(task: str, tokenizer: Any, examples: list[Example]) -> Any:
    model = make_model({**SIZES, "vocab_size": len(tokenizer)})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    tokens = torch.tensor([tokenizer.encode(f"{question} <turn> {answer} <end>") for question, answer in examples])
    start = tokens[0].tolist().index(tokenizer.convert_tokens_to_ids("<turn>")) + 1
    while True:
        batch = tokens[torch.randint(len(tokens), (64,))]
        optimizer.zero_grad()
        model(batch, labels=batch.masked_fill(torch.arange(tokens.shape[1]) < start, -100)).loss.backward()
        optimizer.step()
        answers = model.generate(tokens[:HELD_OUT, :start], max_length=tokens.shape[1], do_sample=False)[:, start:]
        pairs = zip(tokenizer.batch_decode(answers, skip_special_tokens=True), examples, strict=False)
        if fmean(compute_score(task, answer, truth) for answer, (_, truth) in pairs) >= WARM_UP_TO[task]:
            return model


def compare(task: str, arguments: list[str]) -> None:
    folder, key = OUT / "inputs" / task, "actor_rollout_ref.model.path"
    folder.mkdir(parents=True, exist_ok=True)
    if task in TASKS:
        write_toy(task, folder)
    else:
        write_demo_data(folder / "train.parquet", folder / "held_out.parquet")
    model = folder if task in TASKS else fetch_model(parse_overrides(RECIPE)[key])
    paths = {key: model, "data.train_files": folder / "train.parquet", "data.val_files": folder / "held_out.parquet"}
    recipe = [*(TOY_RECIPE if task in TASKS else RECIPE), *(f"{name}={quote(path)}" for name, path in paths.items())]
    command = [str(Path(sys.executable).with_name("orarl")), "compare", "--out", str(OUT / task), *recipe]
    with local_ray_environment() as environment:
        for options in COMPARISONS[task]:
            subprocess.run([*command, *options, *arguments], env=environment, check=True)
    write_report(runs := find_runs([OUT / task]), OUT / task / "report.html")
    show([describe_cpu(), *table(*tabulate_results(group_runs(runs)))])


def plot() -> None:
    titles = {"span": "Graded: find a span (IoU)", "sorting": "Sparse: sort four digits (exact)"}
    with canvas(9, 3.4) as figure:
        figure.set_facecolor("white")
        for axes, (task, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            lines = draw_curves(
                axes, group_runs(find_runs([OUT / task])), lambda run: run.validation, "Held-out reward", STEPS
            )
            axes.set_title(title)
        add_legend(figure, {name.partition(",")[0]: line for name, line in lines.items()}, columns=len(lines))
        (HERE.parent / "docs/learning.svg").write_bytes(as_svg(figure))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["plot"]:
            plot()
        case [task, *rest] if task in COMPARISONS:
            compare(task, rest)
        case _:
            sys.exit(__doc__)
