"""The hosts' own reward functions: the answer format that each accepts, and the range that it scores in."""

import re
from dataclasses import dataclass, replace

from orarl.config import ANSWER_SLOT
from orarl.samples.sample import Sample, as_text, lookup, written_answer
from orarl.tasks.formats import END_THINK, THINK

# verl's GSM8K script keeps the solution in extra_info.answer. Its other scripts keep none, but users add one.
SOLUTION_COLUMNS = ("extra_info.solution", "solution", "extra_info.answer")


@dataclass(frozen=True)
class StockFormat:
    template: str  # the final answer, as the reward function expects it
    final_answer: str  # a pattern that finds a final answer in a solution
    reward_range: tuple[float, float] = (0, 1)
    needs_think_tags: bool = False

    def write_final(self, sample: Sample) -> str:
        return self.template.replace(ANSWER_SLOT, written_answer(sample))

    def finish(self, sample: Sample, solution: str) -> str:
        """Return the solution, which may be empty, as a response in this format.

        In DAPO's format, the annotation `4` with the solution `2 + 2` becomes `2 + 2\\nAnswer: 4`.
        """
        final = self.write_final(sample)
        if self.needs_think_tags and END_THINK not in solution:
            return f"{THINK}{solution.lstrip().removeprefix(THINK)}{END_THINK}{final}"
        if re.search(self.final_answer, solution.rpartition(END_THINK)[2]):
            return solution
        return f"{solution}\n{final}" if solution else final


_BOXED = StockFormat(r"\boxed{{answer}}", r"\\boxed\{")
_DAPO = StockFormat("Answer: {answer}", r"(?m)^ *Answer: .*\s*\Z", reward_range=(-1, 1))
_FORMATS = {
    "openai/gsm8k": StockFormat("#### {answer}", r"#### -?[0-9.,]+\s*\Z"),
    "lighteval/MATH": _BOXED,
    "DigitalLearningGmbH/MATH-lighteval": _BOXED,
    "HuggingFaceH4/MATH-500": _BOXED,
    "math": _DAPO,
    "math_dapo": _DAPO,
    "math_dapo_reasoning": _DAPO,
    "hiyouga/geometry3k": replace(_BOXED, needs_think_tags=True),
}
# The keys are the values of REWARD_NAME in EasyR1's example reward functions.
EASYR1_FORMATS = {
    "math": replace(_BOXED, needs_think_tags=True),
    "r1v": StockFormat("<answer>{answer}</answer>", "<answer>", needs_think_tags=True),
    "dapo": _DAPO,
}


def find_solution(sample: Sample) -> str:
    candidates = (as_text(lookup(sample, column)) for column in SOLUTION_COLUMNS)
    return next((text for text in candidates if text.strip() not in ("", written_answer(sample).strip())), "")


def find_stock_format(data_source: str) -> StockFormat | None:
    return _DAPO if data_source.startswith("aime") else _FORMATS.get(data_source)
