"""Writes the data and the starting model of each task of the learning benchmark. Both are the same on one machine."""

import functools
import random
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pandas
import public_tasks
import torch
import toy_tasks
from small_model import make_model, make_tokenizer
from toy_tasks import FAMILIES, FEW_MISTAKES, MISTAKES, WORDS, Example, blur_span, look_up, solve_backwards

OUT = Path("outputs/learning").resolve()
PARTS = {"validation": 256, "test": 256, "train": 512}
PRETRAINED_PARTS = {"validation": 64, "test": 128, "train": 512}
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_LONG = 12  # look-ups in a row
# Each starting model's steps of training, and what it trains on.
_WARM_UPS: dict[str, tuple[int, Callable[[random.Random], Example]]] = {
    "span": (45, FAMILIES["span"]),
    "sorting": (25, FAMILIES["sorting"]),
    "look_ups": (1500, functools.partial(look_up, mistakes=MISTAKES)),
    "stronger_look_ups": (1500, functools.partial(look_up, mistakes=FEW_MISTAKES)),
    "long_look_ups": (1500, functools.partial(look_up, mistakes=MISTAKES, count=_LONG)),
}
_SECONDS = 240  # of training on one core, for each method on a public task


class Task(NamedTuple):
    title: str
    family: str  # its data source
    response_tokens: int
    steps: int = 0  # With a time limit as well, this serves only the quick loop, whose steps cost far less.
    seconds: int = 0
    prompts_per_step: int = 16
    has_solutions: bool = False
    usual_rate: float = 3e-4  # The sweep of GRPO's learning rate starts here.
    is_pretrained: bool = False  # Such a model is slow, so it gets fewer held-out prompts and one seed for tuning.
    variant: str = ""  # "noisy" labels, "backward" solutions or "long" ones
    grpo_of: str = ""  # GRPO reads no oracle, so this task has the GRPO runs of one that differs only in them.
    rates_of: str = ""  # A method that has no sweep on this task takes its rates from that one.

    @property
    def methods(self) -> tuple[str, ...]:
        """Equal steps are no equal cost, so the baselines run only where there is a time limit."""
        if not self.seconds:
            return ("auto",)
        return ("auto", "sft_grpo", "sft") if self.grpo_of else ("auto", "sft_grpo", "sft", "grpo")

    @property
    def rewards(self) -> ModuleType:
        return public_tasks if self.family in public_tasks.FLAGS else toy_tasks


def _public(title: str, source: str, response_tokens: int) -> Task:
    return Task(title, source, response_tokens, 0, _SECONDS, 8, usual_rate=3e-5, is_pretrained=True)


_SVAMP = _public("", "svamp", 40)._replace(seconds=2 * _SECONDS, rates_of="banking77")
TASKS = {
    "banking77": _public("banking77", "banking77", 12),
    "xquad": _public("XQuAD", "xquad", 16),
    "svamp": _SVAMP._replace(title="SVAMP, with solutions", has_solutions=True),
    "bare_svamp": _SVAMP._replace(title="SVAMP, with bare answers", grpo_of="svamp"),
    "backward": Task("Look-ups, solved backwards", "look_ups", 20, 64, 90, has_solutions=True, variant="backward"),
    "span": Task("Find a span", "span", 4, 128),
    "noisy_span": Task("Find a span, with noisy labels", "span", 4, 64, variant="noisy"),
    "sorting": Task("Sort four digits", "sorting", 6, 512),
    "solved_look_ups": Task("Look-ups, with solutions", "look_ups", 10, 32, has_solutions=True),
    "bare_look_ups": Task("Look-ups, with bare answers", "look_ups", 10, 64),
    "person": Task("Name a person", "person", 3, 16, prompts_per_step=8, usual_rate=1e-5, is_pretrained=True),
    "long": Task("Twelve look-ups, with solutions", "look_ups", 16, 32, has_solutions=True, variant="long"),
}


def write_inputs(name: str, data: Path | None = None) -> tuple[Path, str]:
    """Return the folder of the task's Parquet files and the path of its model. Existing ones are used as they are."""
    task, folder = TASKS[name], OUT / "inputs" / name
    parts = _generate(task) if task.rewards is toy_tasks else {}
    folder.mkdir(parents=True, exist_ok=True)
    for part in PARTS:
        if (file := folder / f"{part}.parquet").exists():
            continue
        if parts:
            pandas.DataFrame([_as_row(task, example) for example in parts[part]]).to_parquet(file)
        elif data is None:
            raise SystemExit(f"The task {name} needs --data, the folder of its files. See benchmarks/public_tasks.py.")
        else:
            public_tasks.prepare(data, task.family, part, task.has_solutions, file)
    if task.is_pretrained:
        from orarl.cli.demo import fetch_model

        return folder, str(fetch_model(PRETRAINED))
    kind = {"backward": "stronger_look_ups", "long": "long_look_ups"}.get(task.variant, task.family)
    model = OUT / "models" / kind
    if not model.exists():
        held_out = {example.question for part in ("validation", "test") for example in parts[part]}
        tokenizer, draft = make_tokenizer(WORDS), model.with_suffix(".draft")
        _warm_up(*_WARM_UPS[kind], tokenizer, held_out).save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        shutil.move(draft, model)
    return folder, str(model)


def _generate(task: Task) -> dict[str, list[Example]]:
    rng, sizes = random.Random(0), PRETRAINED_PARTS if task.is_pretrained else PARTS
    examples: dict[str, Example] = {}
    while len(examples) < sum(sizes.values()):
        example = look_up(rng, count=_LONG) if task.variant == "long" else FAMILIES[task.family](rng)
        examples[example.question] = example
    remaining = iter(examples.values())
    parts = {part: [next(remaining) for _ in range(size)] for part, size in sizes.items()}
    if task.variant == "noisy":
        parts["train"] = [blur_span(example, rng) for example in parts["train"]]
    if task.variant == "backward":
        parts["train"] = list(map(solve_backwards, parts["train"]))
    return parts


def _as_row(task: Task, example: Example) -> dict[str, Any]:
    instructions = [{"role": "system", "content": public_tasks.SYSTEM}] if task.is_pretrained else []
    return {
        "data_source": task.family,
        "prompt": [*instructions, {"role": "user", "content": example.question}],
        "reward_model": {"ground_truth": example.answer},
        "extra_info": {"oracle": example.solution if task.has_solutions else ""},
    }


def _warm_up(steps: int, draw: Callable[[random.Random], Example], tokenizer: Any, held_out: set[str]) -> Any:
    """Train a two-layer model part of the way, on fresh examples. For look-ups it learns the method, with mistakes."""
    model, rng = make_model({**SIZES, "vocab_size": len(tokenizer)}), random.Random(1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(steps):
        drawn = [draw(rng) for _ in range(64)]
        examples = [example for example in drawn if example.question not in held_out]
        tokens, start = _encode(tokenizer, examples)
        optimizer.zero_grad()
        model(tokens, labels=tokens.masked_fill(torch.arange(tokens.shape[1]) < start, -100)).loss.backward()
        optimizer.step()
    return model


def _encode(tokenizer: Any, examples: Sequence[Example]) -> tuple[torch.Tensor, int]:
    """Return the examples' tokens, which are equally many, and the position at which their responses start."""
    texts = [f"{example.question} <turn> {example.solution or example.answer} <end>" for example in examples]
    return torch.tensor(tokenizer(texts)["input_ids"]), len(examples[0].question.split()) + 1
