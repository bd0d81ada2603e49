"""Takes an oracle's text from its source to the chat template. The trainers and `orarl data check` all use this."""

import logging
from dataclasses import replace

from orarl.config import OracleSettings
from orarl.data.samples import Sample, as_text, ground_truth
from orarl.models.response_form import ResponseForm, ThinkBlock, find_final_answer
from orarl.oracles.bare import THINKING_OFF, is_bare, why_withheld
from orarl.oracles.finding import OracleText, find_oracle_text
from orarl.oracles.solutions import Solutions
from orarl.oracles.trials import Trials
from orarl.oracles.writers import Writers
from orarl.rewards.reward_function import RewardFunction
from orarl.tasks.formats import END_THINK, THINK, after_reasoning

logger = logging.getLogger(__name__)


class OracleTexts:
    def __init__(
        self, settings: OracleSettings, reward_function: RewardFunction, lowest_score: float, form: ResponseForm
    ) -> None:
        self._settings, self._form = settings, form
        self._trials = Trials(reward_function, lowest_score, form)
        self.writers = Writers(self._trials)
        self._solutions = Solutions(self._trials)
        self._notes: list[str] = []

    def find(self, sample: Sample) -> OracleText:
        """Return the sample's oracle as a response that the model could have sampled."""
        found = find_oracle_text(sample, self._settings, self.writers.write, self._solutions.complete)
        if not found.text or found.dialogue:
            return found
        final = found.final
        if self._form.thinks and not final and END_THINK not in found.text:
            final = find_final_answer(found.text, as_text(ground_truth(sample)))
        text = self._form.fit(found.text, final, found.is_bare)
        # An oracle that leaves the place for reasoning empty teaches what a bare answer does, however long it is.
        skips_reasoning = found.is_bare or (self._form.thinks and text.startswith(self._form.lead))
        if text == found.text:
            return replace(found, is_bare=skips_reasoning)
        fitted = OracleText(text, f"{found.origin}, fitted to the chat template", skips_reasoning)
        if self._form.is_required:
            return replace(fitted, fix=self._describe_fix())
        if text.strip() == found.text.strip():
            return fitted
        return self._ask_the_reward_function(sample, found, fitted)

    def find_as_stored(self, sample: Sample) -> OracleText:
        """Return the annotation as the data has it, which is what a teacher is shown."""
        return find_oracle_text(sample, self._settings, self.writers.write)

    def why_withheld(self, sample: Sample) -> str:
        """Return why the sample's bare answer is withheld from the start, or empty text if it is not."""
        return why_withheld(self._settings, self._form, self.writers.is_maths(sample))

    def describe(self) -> list[str]:
        """Return the sentences that the log has of the reward function's choices."""
        return [*self.writers.describe(), *self._notes]

    def _ask_the_reward_function(self, sample: Sample, found: OracleText, fitted: OracleText) -> OracleText:
        """Where the model could also sample another text, take that if it scores higher than the fitted one."""
        notes = {fitted: ""}
        if self._form.block is ThinkBlock.CLOSED:
            answer = self._form.fit(after_reasoning(found.text))
            origin = f"{found.origin}, without its reasoning"
            alone = OracleText(answer, origin, is_bare(answer, as_text(ground_truth(sample))))
            notes[alone] = "lose their reasoning: thinking is off, and the reward function wants the answer alone"
            notes[found] = f"keep their {THINK} block although thinking is off: the reward function demands it"
        else:
            notes[found] = f"get no {THINK} block from the chat template: the reward function pays less with it"
        is_closed = self._form.block is ThinkBlock.CLOSED  # A second block is then only better than no oracle.
        chosen = self._trials.choose(f"fitting, {fitted.is_bare}", sample, list(notes), ends_in_last_resort=is_closed)
        sentence = f"The oracles of {sample.get('data_source')} {notes[chosen]}."
        if notes[chosen] and sentence not in self._notes:
            self._notes.append(sentence)
            logger.warning("orarl: %s", sentence)
        return chosen

    def _describe_fix(self) -> str:
        start = f"what follows {END_THINK}" if self._form.block is ThinkBlock.OPEN else "the response's last channel"
        fix = f"Under this chat template every response reasons first, so the reward function must judge {start}."
        return f"{fix} {THINKING_OFF}" if self._form.has_switch else fix
