"""Turns a worked solution from the column `oracle.key` into a whole response.

Such a column may hold only the working, or a whole response in a format that only the user's reward function knows.
A host's own function and ours get the completed text. Any other function is tried on both texts, and keeps the column's
text unless it scores the completed one higher.
"""

import re
from collections import Counter

from orarl.data.samples import Sample
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Oracle, call_in_this_process, score_oracles
from orarl.oracles.writers import MOST_TRIALS
from orarl.rewards.reward_function import RewardFunction
from orarl.rewards.stock_formats import StockFormat
from orarl.tasks.formats import CLOSE, END_THINK, OPEN, after_reasoning


class Solutions:
    def __init__(self, reward_function: RewardFunction, lowest_score: float, in_think_block: bool) -> None:
        self._reward_function = reward_function
        self._lowest_score = lowest_score
        self._in_think_block = in_think_block
        # Both are kept for each data source, and apart for the solutions that leave their think block open.
        self._needs_completing: dict[tuple[str, bool], bool] = {}
        self._trials = Counter[tuple[str, bool]]()

    def complete(self, sample: Sample, solution: OracleText, bare_answer: OracleText) -> OracleText:
        """Give the solution the final answer and the end of its think block, where it lacks them."""
        text = self._find_format(sample, bare_answer).finish(sample, solution.text, self._in_think_block)
        if text == solution.text:
            return solution
        completed = OracleText(text, f"{solution.origin}, completed")
        reward = self._reward_function
        if reward.known_range(sample) is not None or reward.is_ours(sample) or self._wins(sample, completed, solution):
            return completed
        return solution

    def _find_format(self, sample: Sample, bare_answer: OracleText) -> StockFormat:
        stock = self._reward_function.stock_format(sample)
        if stock is not None and bare_answer.text == stock.write(sample, self._in_think_block):
            return stock
        final = after_reasoning(bare_answer.text)
        # Our tasks accept nothing but a think block before the answer.
        if final.startswith(OPEN):
            return StockFormat(final, rf"{CLOSE}\s*\Z", needs_think_tags=True)
        return StockFormat(final, rf"(?<!\w){re.escape(final)}\W*\Z", needs_think_tags=END_THINK in bare_answer.text)

    def _wins(self, sample: Sample, completed: OracleText, solution: OracleText) -> bool:
        is_open = self._in_think_block and END_THINK not in solution.text
        kind = str(sample.get("data_source")), is_open
        if kind not in self._needs_completing:
            oracles = [Oracle.without_tokens(completed), Oracle.without_tokens(solution)]
            call = call_in_this_process(self._reward_function)
            new, old = score_oracles([sample, sample], oracles, [self._lowest_score, self._lowest_score], call)
            self._trials[kind] += 1
            if new.rank != old.rank:
                self._needs_completing[kind] = new.rank > old.rank
            elif self._trials[kind] == MOST_TRIALS:
                self._needs_completing[kind] = is_open
        # Where the scores do not decide, only an open think block is a reason to change the user's text.
        return self._needs_completing.get(kind, is_open)
