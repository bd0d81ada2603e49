"""verl's own data sets: the answer format that each of its scorers accepts, and the range that it scores in."""

from dataclasses import dataclass

from orarl.integrations.oracle_text import Sample, as_text, ground_truth, lookup

# verl's GSM8K script keeps the solution in extra_info.answer. Its other scripts keep none, but users add one.
_SOLUTION_COLUMNS = ("extra_info.solution", "solution", "extra_info.answer")


@dataclass(frozen=True)
class StockFormat:
    marker: str  # what the scorer looks for, and the final answer follows
    closing: str = ""
    reward_range: tuple[float, float] = (0, 1)
    needs_think_tags: bool = False

    def write(self, sample: Sample) -> str:
        """The sample's worked solution, with the final answer added if it has none; else the bare answer."""
        answer = as_text(ground_truth(sample))
        final = f"{self.marker}{answer}{self.closing}"
        candidates = (as_text(lookup(sample, column)) for column in _SOLUTION_COLUMNS)
        solution = next((text for text in candidates if text.strip() not in ("", answer.strip())), "")
        if self.needs_think_tags and "</think>" not in solution:
            return f"<think>{solution}</think>{final}"
        if self.marker in solution.rpartition("</think>")[2]:
            return solution
        return f"{solution}\n{final}" if solution else final


_BOXED = StockFormat("\\boxed{", "}")
_DAPO = StockFormat("Answer: ", reward_range=(-1, 1))
_FORMATS = {
    "openai/gsm8k": StockFormat("#### "),
    "lighteval/MATH": _BOXED,
    "DigitalLearningGmbH/MATH-lighteval": _BOXED,
    "HuggingFaceH4/MATH-500": _BOXED,
    "math": _DAPO,
    "math_dapo": _DAPO,
    "math_dapo_reasoning": _DAPO,
    "hiyouga/geometry3k": StockFormat("\\boxed{", "}", needs_think_tags=True),
}


def find_stock_format(data_source: str) -> StockFormat | None:
    return _DAPO if data_source.startswith("aime") else _FORMATS.get(data_source)
