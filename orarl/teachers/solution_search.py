"""Asks a teacher for one response after another to each prompt, until one of them is a solution."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tqdm import tqdm

from orarl.data.samples import Sample
from orarl.data.tally import Tally
from orarl.errors import OraRLError
from orarl.inference.answers import MOST_REFUSALS_AT_FIRST, Answer, Answerer, Chat, PromptRefused
from orarl.inference.chats import derive_seed, digest
from orarl.inference.response_log import ResponseLog
from orarl.teachers.solution_judge import Rejection, Solution, SolutionJudge


class Problem(NamedTuple):
    """A sample that needs a solution."""

    position: int  # among all rows of the data
    chat: Chat
    sample: Sample


@dataclass
class _Prompt:
    """The samples that have the same prompt, and so share its responses. DAPO-Math repeats each of its prompts."""

    key: str  # the digest of its messages
    unsolved: list[Problem] = field(default_factory=list)


class _Request(NamedTuple):
    prompt: _Prompt
    attempt: int


class SolutionSearch:
    def __init__(self, judge: SolutionJudge, log: ResponseLog, most_attempts: int) -> None:
        self._judge = judge
        self._log = log
        self._most_attempts = most_attempts
        self.solutions: dict[int, Solution] = {}  # by the row's position
        self.rejections = Tally(1)  # of responses, by the value of their flaw
        self.refusals: list[PromptRefused] = []
        self.new_responses = 0
        self.stored_responses = 0

    def run(self, problems: Sequence[Problem], teacher: Answerer, batch_size: int) -> None:
        """Judge the stored responses, and then ask for those that are still needed.

        A prompt has one request under way at a time, so the teacher writes nothing after the prompt's solution.
        """
        prompts = _group_by_prompt(problems)
        for prompt in tqdm(prompts, "Scoring stored responses", delay=5):
            for answer in self._log.answers(prompt.key):
                if prompt.unsolved:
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
                    self._stop_if_all_are_refused(len(self.refusals) - refused_by_check)
                    bar.update()
                    continue
                self._log.add(prompt.key, attempt, outcome)
                self.new_responses += 1
                self._try_answer(prompt, outcome)
                bar.set_postfix(solved_rows=len(self.solutions), responses=self.new_responses, refresh=False)
                if following := self._next_request(prompt):
                    waiting.appendleft(following)  # A server still has this prompt in its cache.
                else:
                    bar.update()

    def _next_request(self, prompt: _Prompt) -> tuple[_Request, Chat] | None:
        attempt = self._log.next_attempt(prompt.key, self._most_attempts)
        if attempt is None or not prompt.unsolved:
            return None
        seed = derive_seed(self._log.sampling.seed, prompt.key, attempt)
        return _Request(prompt, attempt), prompt.unsolved[0].chat._replace(seed=seed)

    def _try_answer(self, prompt: _Prompt, answer: Answer) -> None:
        """Make the response the oracle of each sample that it solves, or count it as rejected if it solves none."""
        rejected = []
        for problem in prompt.unsolved:
            verdict = self._judge.judge(problem.sample, answer)
            if isinstance(verdict, Rejection):
                rejected.append((problem, verdict))
            else:
                self.solutions[problem.position] = verdict
        if len(rejected) == len(prompt.unsolved):
            problem, rejection = rejected[0]
            self.rejections.add(rejection.flaw.value, f"{problem.chat.where}: {rejection.evidence}")
        prompt.unsolved = [problem for problem, _ in rejected]

    def _stop_if_all_are_refused(self, refused: int) -> None:
        if self._log.is_empty and refused >= MOST_REFUSALS_AT_FIRST:
            raise OraRLError(f"The teacher refused its first {refused} prompts. For example, {self.refusals[-1]}")


def _group_by_prompt(problems: Sequence[Problem]) -> list[_Prompt]:
    prompts: dict[str, _Prompt] = {}
    for problem in problems:
        key = digest(problem.chat.messages)
        prompts.setdefault(key, _Prompt(key)).unsolved.append(problem)
    return list(prompts.values())
