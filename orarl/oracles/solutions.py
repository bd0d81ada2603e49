"""Turns a worked solution from the column `oracle.key` into a whole response.

Such a column may hold only the working, or a whole response in a format that only the user's reward function knows.
A host's own function and ours get the completed text. Any other function is tried on both texts, and keeps the column's
text unless it scores the completed one higher.
"""

import re

from orarl.data.samples import Sample
from orarl.models.response_form import ThinkBlock
from orarl.oracles.finding import OracleText
from orarl.oracles.trials import Trials
from orarl.rewards.stock_formats import StockFormat
from orarl.tasks.formats import CLOSE, END_THINK, OPEN, after_reasoning


class Solutions:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._reward_function = trials.reward_function

    def complete(self, sample: Sample, solution: OracleText, bare_answer: OracleText) -> OracleText:
        """Give the solution the final answer, where it lacks one."""
        answer_format = self._find_format(sample, bare_answer)
        text = answer_format.finish(sample, solution.text)
        if text == solution.text:
            return solution
        completed = OracleText(text, f"{solution.origin}, completed", final=answer_format.write_final(sample))
        if self._reward_function.known_range(sample) is not None or self._reward_function.is_ours(sample):
            return completed
        # Where the scores do not decide, only an open think block is a reason to add to the user's text.
        if self._trials.form.block is ThinkBlock.OPEN and END_THINK not in solution.text:
            return self._trials.choose("completing an open block", sample, [completed, solution])
        return self._trials.choose("completing", sample, [solution, completed])

    def _find_format(self, sample: Sample, bare_answer: OracleText) -> StockFormat:
        stock = self._reward_function.stock_format(sample)
        if stock is not None and bare_answer.text == stock.write(sample):
            return stock
        final = after_reasoning(bare_answer.text)
        # Our tasks accept nothing but a think block before the answer.
        if final.startswith(OPEN):
            return StockFormat(final, rf"{CLOSE}\s*\Z", needs_think_tags=True)
        return StockFormat(final, rf"(?<!\w){re.escape(final)}\W*\Z", needs_think_tags=END_THINK in bare_answer.text)
