"""Takes an oracle's text from its source to the chat template. The trainers and `orarl data check` all use this."""

import logging
from dataclasses import replace

from orarl.config import OracleSettings
from orarl.data.samples import Sample, written_answer
from orarl.models.prompt_forms import PromptForms
from orarl.models.response_form import ResponseForm, ThinkBlock, find_final_answer
from orarl.oracles.bare import THINKING_OFF, is_bare, why_withheld
from orarl.oracles.finding import OracleText, find_oracle_text
from orarl.oracles.readings import Readings
from orarl.oracles.solutions import Solutions
from orarl.oracles.trials import Trials
from orarl.oracles.writers import Writers
from orarl.rewards.reward_function import RewardFunction
from orarl.tasks.formats import END_THINK, THINK, after_reasoning

logger = logging.getLogger(__name__)


class OracleTexts:
    def __init__(
        self,
        settings: OracleSettings,
        reward_function: RewardFunction,
        reward_range: tuple[float, float],
        forms: PromptForms,
    ) -> None:
        self._settings, self._forms = settings, forms
        self.trials = Trials(reward_function, reward_range, forms)
        self.writers = Writers(self.trials)
        self._solutions = Solutions(self.trials)
        self._readings = Readings(settings, self.trials, self.writers, self._find_unfitted)
        self._notes: list[str] = []

    def find(self, sample: Sample) -> OracleText:
        """Return the sample's oracle as a response that the model could have sampled."""
        sample, left_out = self._readings.read(sample)
        found = self._find_unfitted(sample)
        fitted = self._fit(sample, found, self._forms.of(sample)) if found.text and not found.dialogue else found
        return replace(fitted, left_out=found.left_out or left_out)

    def _find_unfitted(self, sample: Sample) -> OracleText:
        return find_oracle_text(sample, self._settings, self.writers.write, self._solutions.complete)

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
        return self._ask_the_reward_function(sample, found, fitted)

    def find_as_stored(self, sample: Sample) -> OracleText:
        """Return the annotation as the data has it, which is what a teacher is shown."""
        return find_oracle_text(sample, self._settings, self.writers.write)

    def why_withheld(self, sample: Sample) -> str:
        """Return why the sample's bare answer is withheld from the start, or empty text if it is not."""
        return why_withheld(self._settings, self._forms.of(sample), self.writers.is_maths(sample))

    def describe(self) -> list[str]:
        """Return the sentences that the log has of the reward function's choices."""
        return [*self.writers.describe(), *self._notes]

    def _ask_the_reward_function(self, sample: Sample, found: OracleText, fitted: OracleText) -> OracleText:
        """Where the model could also sample another text, take that if it scores higher than the fitted one."""
        notes, form = {fitted: ""}, self._forms.of(sample)
        if form.block is ThinkBlock.CLOSED:
            answer = form.fit(after_reasoning(found.text))
            origin = f"{found.origin}, without its reasoning"
            alone = OracleText(answer, origin, is_bare(answer, written_answer(sample)))
            notes[alone] = "lose their reasoning: thinking is off, and the reward function wants the answer alone"
            notes[found] = f"keep their {THINK} block although thinking is off: the reward function demands it"
        else:
            notes[found] = f"get no {THINK} block from the chat template: the reward function pays less with it"
        is_closed = form.block is ThinkBlock.CLOSED  # A second block is then only better than no oracle.
        chosen = self.trials.choose(
            f"fitting, {form.block}, {fitted.is_bare}", sample, list(notes), ends_in_last_resort=is_closed
        )
        sentence = f"The oracles of {sample.get('data_source')} {notes[chosen]}."
        if notes[chosen] and sentence not in self._notes:
            self._notes.append(sentence)
            logger.warning("orarl: %s", sentence)
        return chosen


def _describe_fix(form: ResponseForm) -> str:
    start = f"what follows {END_THINK}" if form.block is ThinkBlock.OPEN else "the response's last channel"
    fix = f"Under this chat template every response reasons first, so the reward function must judge {start}."
    return f"{fix} {THINKING_OFF}" if form.has_switch else fix
