"""The exact KL between students and a teacher, per token of each student's own samples on held-out prompts.

    python benchmarks/teacher_kl.py --teacher MODEL --data FILE BEFORE AFTER

It uses none of the training losses: only plain float32 log-softmax, a row at a time.
"""

import argparse
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from orarl.models.cpu.generation import Request, Sampling, sample
from orarl.models.turns import encode_prompt, find_stop_ids
from orarl.samples.demonstrations import read_prompts

BATCH = 32


@torch.inference_mode()
def measure(student: Any, teacher: Any, prompts: list[list[int]], stop_ids: frozenset[int], limit: int) -> torch.Tensor:
    """Return each response's length, and its sums of KL(student ‖ teacher) and KL(teacher ‖ student)."""
    sums = []
    for start in tqdm(range(0, len(prompts), BATCH), leave=False):
        requests = [Request(tuple(ids), limit, seed) for seed, ids in enumerate(prompts[start : start + BATCH], start)]
        for request, response in zip(requests, sample(student, requests, Sampling(stop_ids=stop_ids)), strict=True):
            tokens, count = torch.tensor([[*request.prompt_ids, *response.token_ids[:-1]]]), len(response.token_ids)
            ours, theirs = (model(tokens, logits_to_keep=count).logits.log_softmax(-1) for model in (student, teacher))
            sums.append([count, (ours.exp() * (ours - theirs)).sum(), (theirs.exp() * (theirs - ours)).sum()])
    return torch.tensor(sums)


def describe(sums: torch.Tensor, tokens: torch.Tensor) -> str:
    """Return the mean per token, and its standard error over prompts."""
    mean = (sums.sum() / tokens.sum()).item()
    error = stdev((sums - mean * tokens).tolist()) / fmean(tokens.tolist()) / len(sums) ** 0.5
    return f"{mean:.3f} ± {error:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("students", nargs="+", metavar="STUDENT")
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--prompts", type=int, default=32, help="the first so many (default: %(default)s)")
    parser.add_argument("--max-tokens", type=int, default=48)
    options = parser.parse_args()

    chats = list(read_prompts(options.data, "prompt"))[: options.prompts]
    teacher = AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.float32)
    print(f"{'KL(student ‖ teacher)':<24}{'KL(teacher ‖ student)':<24}tokens  student")
    for path in options.students:
        student, tokenizer = (
            AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32),
            AutoTokenizer.from_pretrained(path),
        )
        prompts = [encode_prompt(tokenizer, messages, {}, where) for where, messages in chats]
        stop_ids = find_stop_ids(tokenizer, student.generation_config)
        tokens, reverse, forward = measure(student, teacher, prompts, stop_ids, options.max_tokens).unbind(1)
        print(f"{describe(reverse, tokens):<24}{describe(forward, tokens):<24}{tokens.sum():<8.0f}{path}", flush=True)


if __name__ == "__main__":
    main()
