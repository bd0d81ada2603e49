"""Asks a teacher for one response after another to each prompt, until one of them can be the sample's oracle."""

import enum
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tqdm import tqdm

from orarl.errors import MissingExtra, OraRLError, excerpt
from orarl.models.response_form import ResponseForm
from orarl.oracles.bare import is_bare
from orarl.oracles.oracle import SCORE_TOLERANCE
from orarl.rewards.failures import UnusableFunction
from orarl.rewards.reward_function import RewardFunction
from orarl.samples.sample import Sample, as_text, digest, ground_truth
from orarl.toolkit.check.judge import ResponseLimit
from orarl.toolkit.generate.answers import MOST_REFUSALS_AT_FIRST, Answer, Answerer, Chat, PromptRefused, derive_seed
from orarl.toolkit.generate.chat_server import fit_reasoning
from orarl.toolkit.generate.response_log import ResponseLog
from orarl.toolkit.tally import Tally

_Request = tuple[str, int]  # the digest of a prompt, and the number of the attempt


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


class Problem(NamedTuple):
    """A sample that needs a solution."""

    position: int  # among all rows of the data
    chat: Chat
    sample: Sample


class SolutionSearch:
    """Samples that have the same prompt share its responses. DAPO-Math repeats each of its prompts."""

    def __init__(self, judge: SolutionJudge, log: ResponseLog, most_attempts: int) -> None:
        self._judge = judge
        self._log = log
        self._most_attempts = most_attempts
        self._unsolved: dict[str, list[Problem]] = {}  # by the digest of their prompt's messages
        self.solutions: dict[int, Solution] = {}  # by the row's position
        self.rejections = Tally(1)  # of responses, by the value of their flaw
        self.refusals: list[PromptRefused] = []
        self.new_responses = 0
        self.stored_responses = 0

    def run(self, problems: Sequence[Problem], teacher: Answerer, batch_size: int) -> None:
        """Judge the stored responses, and then ask for those that are still needed.

        A prompt has one request under way at a time, so the teacher writes nothing after the prompt's solution.
        """
        for problem in problems:
            self._unsolved.setdefault(digest(problem.chat.messages), []).append(problem)
        prompts = list(self._unsolved)
        for prompt in tqdm(prompts, "Scoring stored responses", delay=5):
            for answer in self._log.answers(prompt):
                if self._unsolved[prompt]:
                    self.stored_responses += 1
                    self._try_answer(prompt, answer)

        waiting: deque[tuple[_Request, Chat]] = deque()
        for request, chat in tqdm(list(filter(None, map(self._next_request, prompts))), "Checking prompts", delay=5):
            try:
                teacher.check(chat)
            except PromptRefused as refusal:
                self.refusals.append(refusal)
            else:
                waiting.append((request, chat))

        refused_by_check = len(self.refusals)
        with tqdm(total=len(prompts), initial=len(prompts) - len(waiting), unit=" prompts") as bar:
            for (prompt, attempt), outcome in teacher.stream(waiting, batch_size):
                if isinstance(outcome, PromptRefused):
                    self.refusals.append(outcome)
                    refused = len(self.refusals) - refused_by_check
                    if self._log.is_empty and refused >= MOST_REFUSALS_AT_FIRST:
                        raise OraRLError(f"The teacher refused its first {refused} prompts. For example, {outcome}")
                    bar.update()
                    continue
                self._log.add(prompt, attempt, outcome)
                self.new_responses += 1
                self._try_answer(prompt, outcome)
                bar.set_postfix(solved_rows=len(self.solutions), responses=self.new_responses, refresh=False)
                if following := self._next_request(prompt):
                    waiting.appendleft(following)  # A server still has this prompt in its cache.
                else:
                    bar.update()

    def _next_request(self, prompt: str) -> tuple[_Request, Chat] | None:
        attempt = self._log.next_attempt(prompt, self._most_attempts)
        if attempt is None or not self._unsolved[prompt]:
            return None
        seed = derive_seed(self._log.sampling.seed, prompt, attempt)
        return (prompt, attempt), self._unsolved[prompt][0].chat._replace(seed=seed)

    def _try_answer(self, prompt: str, answer: Answer) -> None:
        """Make the response the oracle of each sample that it solves, or count it as rejected if it solves none."""
        rejected = []
        for problem in self._unsolved[prompt]:
            verdict = self._judge.judge(problem.sample, answer)
            if isinstance(verdict, Rejection):
                rejected.append((problem, verdict))
            else:
                self.solutions[problem.position] = verdict
        if len(rejected) == len(self._unsolved[prompt]):
            problem, rejection = rejected[0]
            self.rejections.add(rejection.flaw.value, f"{problem.chat.where}: {rejection.evidence}")
        self._unsolved[prompt] = [problem for problem, _ in rejected]
