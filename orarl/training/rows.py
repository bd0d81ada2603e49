"""The rows of a step, as the driver and the workers see them.

A row is a prompt with one response. Each term, metric and correction picks its rows by their `RowKind`.
"""

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from orarl.algorithm.groups import Floats, Ints
from orarl.models.passes.packing import TokenRow
from orarl.oracles.oracle import Fault, Oracle
from orarl.samples.sample import Sample
from orarl.teachers.scoring import TeacherOutput
from orarl.teachers.served import LogProbs
from orarl.teachers.teacher_prompt import TeacherPrompt
from orarl.teachers.translation import Translation, Translator

NO_RANGE = (-math.inf, math.inf)  # The scores of a reward model have no bounds.


class RowKind(enum.Enum):
    SAMPLED = "sampled"  # a rollout of the policy
    ORACLE = "oracle"
    DEMONSTRATION = "demonstration"
    PADDING = "padding"  # a copy of another row that evens out the ranks' work, and counts in nothing


@dataclass(frozen=True, eq=False)
class Prompt:
    """What all rows of one group have in common."""

    oracle: Oracle
    reward_range: tuple[float, float] = (0, 1)  # or `NO_RANGE`
    task: str = ""  # the sample's `data_source`
    teacher_prompt: TeacherPrompt | None = None  # None if the teacher reads the student's prompt
    text: str = ""  # the text of the prompt's messages, for the group log
    key: bytes = b""  # identifies the sample in a run that remembers its prompts
    replaced_oracle: Oracle | None = None  # the data's oracle, where `oracle` is an earlier success of the model
    loop: str = ""  # the name of the host's agent loop that answers it, unless that is a single turn
    bare: Oracle | None = None  # the data's oracle, if the watch follows it as a bare answer, even while it is withheld
    has_returned: bool = False  # It was stuck in the last step, and is in this one beside the data's next prompts.
    media: str = ""  # the kinds of media that it shows, such as "image and video"
    sample: Sample = field(default_factory=dict)

    @property
    def range_width(self) -> float:
        """What a score is divided by to compare it across data sources, which is 1 without a range."""
        lowest, highest = self.reward_range
        return highest - lowest if math.isfinite(lowest) else 1.0

    @property
    def shows_annotation(self) -> bool:
        """Whether the teacher's prompt has the annotation in it."""
        return self.teacher_prompt is not None and self.teacher_prompt.has_annotation

    @property
    def has_oracle(self) -> bool:
        return self.oracle.fault is None

    @property
    def is_withheld(self) -> bool:
        """Whether the data's oracle is withheld, as a bare answer or on the first stage's word."""
        return (self.replaced_oracle or self.oracle).fault is Fault.BARE


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """A step's rollouts and oracles on the driver, after the reward function has scored them.

    A group has any number of rows, and they need not be adjacent. In this example the second prompt has lost a
    rollout and has no oracle:

        prompt_of_row   0        0        0        1        1        0
        kinds           sampled  sampled  sampled  sampled  sampled  oracle
    """

    prompts: Sequence[Prompt]
    prompt_of_row: Ints
    kinds: Sequence[RowKind]
    scores: Floats
    lengths: Ints  # the tokens of the prompt and the response together
    prompt_lengths: Ints
    read_tokens: Callable[[Ints], list[TokenRow]]  # fetches these rows' prompts and responses from the host
    asked: Sequence[int] | None = None  # each prompt's number of rollouts, if some may have been lost

    def read_responses(self, numbers: Ints) -> list[list[int]]:
        return [row.response.tolist() for row in self.read_tokens(numbers)]


@dataclass(frozen=True, eq=False)
class RowNote:
    """What the driver tells a worker about a row, beside the tokens that the host carries."""

    name: str  # names the row in errors
    kind: RowKind
    teacher_prompt: TeacherPrompt | None = None
    served: LogProbs | None = None  # the response's log-probs under a teacher at a server
    translation: Translation | None = None  # for a teacher with another tokenizer

    def translated(self, row: TokenRow, translator: Translator | None) -> "RowNote":
        prompt = None if self.teacher_prompt is None else self.teacher_prompt.token_ids
        return self if translator is None else replace(self, translation=translator.translate(row, prompt))

    def as_the_teacher_reads(self, row: TokenRow) -> TokenRow:
        if self.translation is not None:
            return self.translation.row
        return row if self.teacher_prompt is None else self.teacher_prompt.rewrite(row, self.name)


PADDING = RowNote("padding", RowKind.PADDING)


@dataclass(eq=False)
class Row:
    """A row on a worker. Both masks have one entry for each token of the response.

    The masks differ where a token trains that the policy did not sample, as in an oracle, and where a sampled token
    does not train, as after rollout correction. Neither covers the output of a tool:

        response   Let me add . [tool: 7] It is 7
        sampled    1   1  1   1  0     0  1  1  1
        trained    1   0  1   1  0     0  1  1  1      rollout correction has rejected "me"
    """

    note: RowNote
    tokens: TokenRow
    trained: Tensor
    sampled: Tensor
    weight: float | None = None  # a demonstration's weight in its term
    teacher: TeacherOutput | None = None  # set once the teacher has read the row

    @classmethod
    def from_host(cls, note: RowNote, tokens: TokenRow, trained: Tensor, own: Tensor) -> "Row":
        """Make a row from a host's masks, which may be padded. `own` marks the tokens of the model's own turns."""
        length = len(tokens.response)
        sampled = own[:length].bool() & (note.kind is RowKind.SAMPLED)
        return cls(note, tokens, trained[:length].bool(), sampled)

    def as_the_teacher_reads(self) -> TokenRow:
        return self.note.as_the_teacher_reads(self.tokens)

    @cached_property
    def gaps(self) -> Tensor:
        """Why the teacher cannot judge each token, as a `Gap`, which is 0 where it can."""
        if self.note.translation is None:
            return torch.zeros_like(self.sampled, dtype=torch.long)
        return self.note.translation.find_gaps(self.sampled).to(self.sampled.device)

    @classmethod
    def padding(cls, tokens: TokenRow) -> "Row":
        nothing = torch.zeros_like(tokens.response, dtype=torch.bool)
        return cls(PADDING, tokens, nothing, nothing)

    @property
    def kind(self) -> RowKind:
        return self.note.kind

    @property
    def length(self) -> int:
        """The number of tokens in the response."""
        return len(self.tokens.response)


def join_responses(column: Iterable[Tensor], rows: Sequence[Row]) -> Tensor:
    """Lay a host's values for each row end to end, without the padding after each response."""
    return torch.cat([values[: row.length] for values, row in zip(column, rows, strict=True)])


def unpad_row(row: Any, prompt_width: int, media: dict[str, Any] | None) -> TokenRow:
    """Read one row of a host's padded batch, which has `input_ids`, `attention_mask` and `position_ids`."""
    is_token = row["attention_mask"].bool()
    tokens, prompt_length = row["input_ids"][is_token], int(is_token[:prompt_width].sum())
    return TokenRow(tokens[:prompt_length], tokens[prompt_length:], row["position_ids"][..., is_token], media or None)
