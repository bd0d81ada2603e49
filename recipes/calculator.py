"""The tool, the reward function and the data of calculator.yaml. Run this file to write the data beside it."""

import operator
import random
import re
from pathlib import Path
from typing import Any

import pandas
from verl.tools.function_tool import function_tool

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
SIZES = {"train": 512, "test": 32}


@function_tool
def calculator(expression: str) -> str:
    """Add, subtract or multiply two whole numbers.

    Args:
        expression: Two numbers with +, - or * between them.
    """
    parts = re.fullmatch(r"\s*(\d{1,30})\s*([-+*])\s*(\d{1,30})\s*", expression)
    if parts is None:
        return "Write two whole numbers with +, - or * between them."
    return str(OPERATIONS[parts[2]](int(parts[1]), int(parts[3])))


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> dict[str, float]:
    """Score the last turn. The text also has the tool's answer, which must not earn anything by itself."""
    answer = re.search(r"It is (\d+)\.\s*$", solution_str)
    is_right = answer is not None and answer[1] == ground_truth
    return {"score": float(is_right), "calls_tool": float("<tool_call>" in solution_str)}


def make_sample(first: int, second: int) -> dict[str, Any]:
    expression, product = f"{first} * {second}", str(first * second)
    # SmolLM2's chat template cannot write `tool_calls`, so the call stands in the content, in Hermes's format.
    call = f'<tool_call>{{"name": "calculator", "arguments": {{"expression": "{expression}"}}}}</tool_call>'
    oracle = [
        {"role": "assistant", "content": call},
        {"role": "tool", "content": product},  # In training, the real tool answers in its place.
        {"role": "assistant", "content": f"It is {product}."},
    ]
    return {
        "data_source": "calculator",
        "prompt": [{"role": "user", "content": f"What is {expression}?"}],
        "reward_model": {"ground_truth": product},
        "extra_info": {"oracle": oracle},
    }


if __name__ == "__main__":
    codes = iter(random.Random(0).sample(range(900 * 900), sum(SIZES.values())))  # No product is asked for twice.
    for part, size in SIZES.items():
        pairs = (divmod(next(codes), 900) for _ in range(size))
        path = Path(__file__).with_name(f"calculator_{part}.parquet")
        pandas.DataFrame([make_sample(100 + first, 100 + second) for first, second in pairs]).to_parquet(path)
        print(f"Wrote {path}.")
