"""A user's tool, and the reward function that reads the digit at the end of a response, out of 9."""

from verl.tools.function_tool import function_tool


@function_tool
def add(a: int, b: int) -> str:
    """Add two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return f"sum {a + b}"


def compute_score(solution_str, **_):
    return int(solution_str[-1]) / 9
