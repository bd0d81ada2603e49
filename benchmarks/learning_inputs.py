"""Writes the data and the starting model of each task of the learning benchmark. Both are the same on one machine."""

import random
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas
import torch
from small_model import make_model, make_tokenizer
from toy_tasks import FAMILIES, WORDS, Example, blur_span, look_up

OUT = Path("outputs/learning").resolve()
SETTINGS = Path(__file__).with_name("learning_settings.json")
PARTS = {"validation": 256, "test": 256, "train": 512}
PRETRAINED_PARTS = {"validation": 64, "test": 128, "train": 512}
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_WARM_UP_STEPS = {"span": 45, "sorting": 25, "look_ups": 1500}
_INSTRUCTION = {"role": "system", "content": "Be brief."}


class Task(NamedTuple):
    title: str
    family: str
    response_tokens: int
    prompts_per_step: int = 16
    has_noisy_labels: bool = False
    has_solutions: bool = False
    usual_rate: float = 3e-4  # Each sweep of the learning rate starts around this.
    shortest_sweep: int = 128  # The sweep of the length goes at least this far.
    is_pretrained: bool = False  # Such a model is slow, so it gets fewer held-out prompts and one seed for tuning.


TASKS = {
    "span": Task("Graded: find a span", "span", 4),
    "noisy_span": Task("Graded, with noisy labels", "span", 4, has_noisy_labels=True),
    "sorting": Task("Sparse: sort four digits", "sorting", 6),
    "solved_look_ups": Task("Reasoning, with worked solutions", "look_ups", 10, has_solutions=True),
    "bare_look_ups": Task("Reasoning, with bare answers", "look_ups", 10),
    "person": Task(
        "SmolLM2-135M: name a person", "person", 3, 8, usual_rate=1e-5, shortest_sweep=16, is_pretrained=True
    ),
}


def write_inputs(name: str) -> tuple[Path, str]:
    """Return the folder of the task's Parquet files and the path of its model. Existing ones are used as they are."""
    task, rng = TASKS[name], random.Random(0)
    examples: dict[str, Example] = {}
    parts = PRETRAINED_PARTS if task.is_pretrained else PARTS
    while len(examples) < sum(parts.values()):
        example = FAMILIES[task.family](rng)
        examples[example.question] = example
    folder, remaining = OUT / "inputs" / name, list(examples.values())
    folder.mkdir(parents=True, exist_ok=True)
    for part, size in parts.items():
        chosen, remaining = remaining[:size], remaining[size:]
        if part == "train" and task.has_noisy_labels:
            chosen = [blur_span(example, rng) for example in chosen]
        if not (folder / f"{part}.parquet").exists():
            pandas.DataFrame([_as_row(task, example) for example in chosen]).to_parquet(folder / f"{part}.parquet")
    if task.is_pretrained:
        from orarl.cli.demo import fetch_model

        return folder, str(fetch_model(PRETRAINED))
    model = OUT / "models" / task.family
    if not model.exists():
        held_out = list(examples)[: PARTS["validation"] + PARTS["test"]]
        tokenizer, draft = make_tokenizer(WORDS), model.with_suffix(".draft")
        _warm_up(task.family, tokenizer, set(held_out)).save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        shutil.move(draft, model)
    return folder, str(model)


def _as_row(task: Task, example: Example) -> dict[str, Any]:
    instructions = [_INSTRUCTION] if task.is_pretrained else []
    return {
        "data_source": task.family,
        "prompt": [*instructions, {"role": "user", "content": example.question}],
        "reward_model": {"ground_truth": example.answer},
        "extra_info": {"oracle": example.solution if task.has_solutions else ""},
    }


def _warm_up(family: str, tokenizer: Any, held_out: set[str]) -> Any:
    """Train a two-layer model part of the way, on fresh examples. For look-ups it learns the method, with mistakes."""
    model, rng = make_model({**SIZES, "vocab_size": len(tokenizer)}), random.Random(1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(_WARM_UP_STEPS[family]):
        drawn = [
            look_up(rng, makes_mistakes=True) if family == "look_ups" else FAMILIES[family](rng) for _ in range(64)
        ]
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
