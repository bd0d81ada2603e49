"""Takes an oracle's text from its source to the chat template. The trainers and `orarl data check` all use this."""

import logging
import re
from dataclasses import replace

from orarl.config import OracleSettings
from orarl.models.response_form import PromptForms, ResponseForm, ThinkBlock, find_final_answer
from orarl.oracles.bare import THINKING_OFF, is_bare, why_withheld
from orarl.oracles.finding import OracleText, find_oracle_text
from orarl.oracles.readings import Readings
from orarl.oracles.trials import Trials
from orarl.oracles.writers import Writers
from orarl.rewards.reward_function import RewardFunction
from orarl.rewards.stock_formats import StockFormat
from orarl.samples.sample import Sample, question_text, written_answer
from orarl.tasks.formats import CLOSE, END_THINK, OPEN, THINK, after_reasoning
from orarl.tasks.maths.conclusions import why_wrong
from orarl.tasks.maths.marks import find_answer

logger = logging.getLogger(__name__)

_NO_WORKING, _WRONG_ANSWER = "Let me think.", "9173"


class OracleTexts:
    def __init__(
        self,
        settings: OracleSettings,
        reward_function: RewardFunction,
        reward_range: tuple[float, float],
        forms: PromptForms,
    ) -> None:
        self._settings, self._reward_function, self._forms = settings, reward_function, forms
        self.trials = Trials(reward_function, reward_range, forms)
        self.writers = Writers(self.trials)
        self._readings = Readings(settings, self.trials, self.writers, self._find_unfitted)
        self._notes: list[str] = []

    def find(self, sample: Sample) -> OracleText:
        """Return the sample's oracle as a response that the model could have sampled."""
        sample, left_out = self._readings.read(sample)
        found = self._find_unfitted(sample)
        fitted = self._fit(sample, found, self._forms.of(sample)) if found.text and not found.dialogue else found
        return replace(fitted, left_out=found.left_out or left_out)

    def _find_unfitted(self, sample: Sample) -> OracleText:
        return find_oracle_text(sample, self._settings, self.writers.write, self._complete)

    def _fit(self, sample: Sample, found: OracleText, form: ResponseForm) -> OracleText:
        final = found.final
        if form.thinks and not final and END_THINK not in found.text:
            final = find_final_answer(found.text, written_answer(sample))
        text = form.fit(found.text, final, found.is_bare)
        # An oracle that leaves the place for reasoning empty teaches what a bare answer does, however long it is.
        skips_reasoning = found.is_bare or (form.thinks and text.startswith(form.lead))
        if text == found.text:
            return replace(found, is_bare=skips_reasoning)
        fitted = OracleText(text, f"{found.origin}, fitted to the chat template", skips_reasoning)
        if form.is_required:
            return replace(fitted, fix=_describe_fix(form))
        if text.strip() == found.text.strip():
            return fitted
        return self._ask_the_reward_function(sample, found, fitted, form)

    def find_as_stored(self, sample: Sample) -> OracleText:
        """Return the annotation as the data has it, which is what a teacher is shown."""
        return find_oracle_text(sample, self._settings, self.writers.write)

    def why_withheld(self, sample: Sample) -> str:
        """Return why the sample's bare answer is withheld from the start, or empty text if it is not."""
        return why_withheld(self._settings, self._forms.of(sample), self.writers.is_maths(sample))

    def describe(self) -> list[str]:
        """Return the sentences that the log has of the reward function's choices."""
        return [*self.writers.describe(), *self._notes]

    def _ask_the_reward_function(
        self, sample: Sample, found: OracleText, fitted: OracleText, form: ResponseForm
    ) -> OracleText:
        """Where the model could also sample another text, take that if it scores higher than the fitted one."""
        notes = {fitted: ""}
        is_closed = form.block is ThinkBlock.CLOSED  # A second block is then only better than no oracle.
        if is_closed:
            answer = form.fit(after_reasoning(found.text))
            origin = f"{found.origin}, without its reasoning"
            alone = OracleText(answer, origin, is_bare(answer, written_answer(sample)))
            notes[alone] = "lose their reasoning: thinking is off, and the reward function wants the answer alone"
            notes[found] = f"keep their {THINK} block although thinking is off: the reward function demands it"
        else:
            notes[found] = f"get no {THINK} block from the chat template: the reward function pays less with it"
        chosen = self.trials.choose(
            f"fitting, {form.block}, {fitted.is_bare}", sample, list(notes), ends_in_last_resort=is_closed
        )
        sentence = f"The oracles of {sample.get('data_source')} {notes[chosen]}."
        if notes[chosen] and sentence not in self._notes:
            self._notes.append(sentence)
            logger.warning("orarl: %s", sentence)
        return chosen

    def _complete(self, sample: Sample, solution: OracleText, bare_answer: OracleText) -> OracleText:
        """Turn a worked solution from the column `oracle.key` into a whole response, with the final answer.

        Such a column may hold only the working, or a whole response in a format that only the user's reward function
        knows. A host's own function and ours get the completed text. Any other function is tried on both texts, and
        keeps the column's text unless it scores the completed one higher. Nothing is added to working that arrives at
        another answer, and nothing is added that the function does not take for an answer, such as hidden tests.
        """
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
        return self.trials.choose("answering", sample, [wrong, OracleText(right, "", final=final)]) is not wrong

    def _pays(self, sample: Sample, solution: OracleText, completed: OracleText) -> bool:
        """Where the scores do not decide, only an open think block is a reason to add to the user's text."""
        if self._forms.of(sample).block is ThinkBlock.OPEN and END_THINK not in solution.text:
            return self.trials.choose("completing an open block", sample, [completed, solution]) is completed
        return self.trials.choose("completing", sample, [solution, completed]) is completed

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


def _describe_fix(form: ResponseForm) -> str:
    start = f"what follows {END_THINK}" if form.block is ThinkBlock.OPEN else "the response's last channel"
    fix = f"Under this chat template every response reasons first, so the reward function must judge {start}."
    return f"{fix} {THINKING_OFF}" if form.has_switch else fix
