"""Turns a worked solution from the column `oracle.key` into a whole response.

Such a column may hold only the working, or a whole response in a format that only the user's reward function knows.
A host's own function and ours get the completed text. Any other function is tried on both texts, and keeps the column's
text unless it scores the completed one higher. Nothing is added to working that arrives at another answer, and nothing
is added that the function does not take for an answer, such as hidden tests.
"""

import re
from dataclasses import replace

from orarl.data.samples import Sample, question_text, written_answer
from orarl.models.response_form import ThinkBlock
from orarl.oracles.finding import OracleText
from orarl.oracles.trials import Trials
from orarl.rewards.stock_formats import StockFormat
from orarl.tasks.formats import CLOSE, END_THINK, OPEN, after_reasoning
from orarl.tasks.maths.conclusions import why_wrong
from orarl.tasks.maths.marks import find_answer

_NO_WORKING, _WRONG_ANSWER = "Let me think.", "9173"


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
        is_known = self._reward_function.known_range(sample) is not None or self._reward_function.is_ours(sample)
        if not is_known and not (self._is_answer(sample, answer_format) and self._pays(sample, solution, completed)):
            return solution
        reason = why_wrong(solution.text, written_answer(sample), question_text(sample))
        return replace(bare_answer, left_out=reason) if reason else completed

    def _is_answer(self, sample: Sample, answer_format: StockFormat) -> bool:
        """Return whether the annotation earns more than a wrong answer in its place, after text that says nothing."""
        right = answer_format.finish(sample, _NO_WORKING)
        start, answer, end = right.rpartition(written_answer(sample))
        if not answer or self._reward_function.needs_reward_model:  # A task has respelt it, or nothing can tell.
            return True
        final = answer_format.write_final(sample)
        wrong = OracleText(start + _WRONG_ANSWER + end, "", final=final.replace(answer, _WRONG_ANSWER))
        return self._trials.choose("answering", sample, [wrong, OracleText(right, "", final=final)]) is not wrong

    def _pays(self, sample: Sample, solution: OracleText, completed: OracleText) -> bool:
        """Where the scores do not decide, only an open think block is a reason to add to the user's text."""
        if self._trials.forms.of(sample).block is ThinkBlock.OPEN and END_THINK not in solution.text:
            return self._trials.choose("completing an open block", sample, [completed, solution]) is completed
        return self._trials.choose("completing", sample, [solution, completed]) is completed

    def _find_format(self, sample: Sample, bare_answer: OracleText) -> StockFormat:
        stock = self._reward_function.stock_format(sample)
        if stock is not None and bare_answer.final == stock.write_final(sample):
            return stock
        final = after_reasoning(bare_answer.text)
        if not bare_answer.is_bare and (marked := find_answer(final)):  # The task `math` writes working too.
            return StockFormat(final[marked.start : marked.end], re.escape(final[marked.start : marked.end]))
        # Our tasks accept nothing but a think block before the answer.
        if final.startswith(OPEN):
            return StockFormat(final, rf"{CLOSE}\s*\Z", needs_think_tags=True)
        return StockFormat(final, rf"(?<!\w){re.escape(final)}\W*\Z", needs_think_tags=END_THINK in bare_answer.text)
