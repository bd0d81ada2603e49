"""Decides whether a teacher's response can be a sample's oracle, and writes it as the student would have to."""

import enum
import math
from typing import NamedTuple

from orarl.data.samples import Sample, as_text, ground_truth
from orarl.errors import MissingExtra, OraRLError, excerpt
from orarl.inference.answers import Answer
from orarl.inference.reasoning import fit_reasoning
from orarl.models.response_form import ResponseForm
from orarl.oracles.bare import is_bare
from orarl.oracles.judge import ResponseLimit
from orarl.oracles.oracle import SCORE_TOLERANCE
from orarl.rewards.failures import UnusableFunction
from orarl.rewards.reward_function import RewardFunction


class Flaw(enum.Enum):
    """Why a response is not kept. Each value completes a sentence that starts with their number."""

    CUT_OFF = "did not end within --max-tokens"
    ENDS_EARLY = "held the token that ends the student's turn"
    REWARD_FAILED = "made the reward function raise"
    BELOW_FULL_SCORE = "scored below --full-score"
    BARE = "gave the right answer without any reasoning"
    TOO_LONG = "scored in full, but took more tokens than --max-response-length"


class Solution(NamedTuple):
    text: str
    tokens: int | None  # as the student counts them, with the end of its turn; None if the student is not known


class Rejection(NamedTuple):
    flaw: Flaw
    evidence: str


class SolutionJudge:
    def __init__(self, reward: RewardFunction, full_score: float, limit: ResponseLimit | None) -> None:
        """`limit` describes the student's chat template and its responses."""
        self._reward = reward
        self._full_score = full_score
        self._form = limit.form if limit else ResponseForm()
        self._limit = limit
        self.highest_score = -math.inf

    @property
    def saw_more_than_full_score(self) -> bool:
        return self.highest_score > self._full_score + SCORE_TOLERANCE

    def check(self, sample: Sample, where: str) -> None:
        """Raise if the reward function cannot score this sample, which must show before any response is paid for."""
        outcome = self._score(sample, "")
        if isinstance(outcome, Exception):
            raise OraRLError(
                f"{where}: the reward function raised {excerpt(outcome)} on an empty response. Name the run's reward "
                "function with --reward, or repair it."
            ) from outcome

    def judge(self, sample: Sample, answer: Answer) -> Solution | Rejection:
        if not answer.finished:
            return Rejection(Flaw.CUT_OFF, excerpt(answer.response))
        verdict = self._judge_text(sample, answer, fit_reasoning(answer.response, True, self._form))
        if isinstance(verdict, Rejection) and self._form.thinks and not self._form.is_required:
            # As in training, a block that the student need not write is left out if the reward function wants that.
            plain = self._judge_text(sample, answer, fit_reasoning(answer.response, True, ResponseForm()))
            return plain if isinstance(plain, Solution) else verdict
        return verdict

    def _judge_text(self, sample: Sample, answer: Answer, text: str) -> Solution | Rejection:
        scored_text = text
        token_ids: list[int] = []
        if self._limit is not None:
            token_ids = self._limit.turn_end.encode(self._limit.tokenizer, text)
            if self._limit.turn_end.comes_early(token_ids):
                return Rejection(Flaw.ENDS_EARLY, excerpt(text))
            scored_text = self._limit.tokenizer.decode(token_ids, skip_special_tokens=True)  # as a host decodes it

        score = self._score(sample, scored_text)
        if isinstance(score, Exception):
            return Rejection(Flaw.REWARD_FAILED, excerpt(score))
        self.highest_score = max(self.highest_score, score)
        if score < self._full_score - SCORE_TOLERANCE:
            return Rejection(Flaw.BELOW_FULL_SCORE, f"{excerpt(text)} scored {score:g}")
        if is_bare(answer.response, as_text(ground_truth(sample))):
            return Rejection(Flaw.BARE, excerpt(answer.response))
        if self._limit is not None and len(token_ids) > self._limit.max_tokens:
            return Rejection(Flaw.TOO_LONG, f"it takes {len(token_ids)} tokens")
        return Solution(text, len(token_ids) or None)

    def _score(self, sample: Sample, response: str) -> float | Exception:
        try:
            return self._reward.score(sample, response)
        except (MissingExtra, UnusableFunction):  # That is no fault of the response.
            raise
        except Exception as error:  # The user's function may raise anything.
            return error
