"""A teacher's pass over the student's responses. A host provides the sharded model and its micro-batches.

The pass stops short of the logits and keeps the hidden states before the last layer. `Head` turns those into what each
term needs, a chunk at a time, so the teacher's whole distribution is never held.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from orarl.config import PREFIX
from orarl.errors import OraRLError
from orarl.losses.anchor import Head
from orarl.models.passes.architectures import find_logit_changes
from orarl.models.passes.packing import TokenRow
from orarl.teachers.translation import Translator
from orarl.teachers.vocabulary import TokenMap


@dataclass(frozen=True)
class TeacherSpec:
    """Tells the workers which teacher to build."""

    path: str
    temperature: float
    offload: bool
    tokens: TokenMap
    translator: Translator | None


@dataclass(frozen=True, eq=False)
class TeacherOutput:
    """What the teacher makes of one response, token by token. It is kept on the CPU."""

    log_probs: Tensor  # under another tokenizer, that of each token's whole chunk
    likeliest: Tensor  # the token that the teacher would have chosen, or -1 if the teacher is at a server
    hidden: Tensor | None  # (tokens, hidden size), where the anchor needs it


class Reading:
    """One pass of a teacher. A host makes `keep_states` a forward pre-hook of the last layer for as long."""

    def __init__(self, rows: Sequence[TokenRow], head: Head, keeps_hidden: bool, columns: list[int], name: str) -> None:
        self._rows, self._head, self._keeps_hidden, self._columns, self._name = rows, head, keeps_hidden, columns, name
        self._states: list[Tensor] = []
        self.outputs: dict[int, TeacherOutput] = {}

    def keep_states(self, _: Any, inputs: tuple[Tensor]) -> Tensor:
        self._states.append(inputs[0])
        return inputs[0][:, :1]  # the model makes logits at its first position only, for `_head_gives`

    def take_states(self, logits: Tensor) -> Tensor:
        """Return the hidden states of the micro-batch for which the model has just returned these `logits`."""
        if not self._states or not (self.outputs or self._head_gives(logits[:, 0], self._states[-1][:, 0])):
            raise OraRLError(
                f"{self._name} cannot be a teacher: its logits are not its last layer's, scaled or soft-capped. Write "
                f"its answers with `orarl teacher generate`, and set {PREFIX}.offline.path."
            )
        return self._states.pop()

    def read_responses(self, numbers: Sequence[int], hidden: Sequence[Tensor]) -> None:
        """Keep the outputs for these rows, from the hidden states that predict each one's response."""
        for number, states in zip(numbers, hidden, strict=True):
            if number < len(self._rows):  # higher numbers are padding
                log_probs, likeliest = self._head.score(states, self._rows[number].response.to(states.device))
                kept = states.cpu() if self._keeps_hidden else None
                self.outputs[number] = TeacherOutput(log_probs.cpu(), likeliest.cpu(), kept)

    def _head_gives(self, logits: Tensor, hidden: Tensor) -> bool:
        """Return whether `Head` gives these logits. Some architectures change them in a way that it does not know."""
        ours = replace(self._head, temperature=1).logits(hidden)
        theirs = logits[:, self._columns].to(ours)
        tolerance = (4 * torch.finfo(ours.dtype).eps + 1e-4) * theirs.nan_to_num(0, 0, 0).abs().max().item()
        return torch.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)


class Teacher(abc.ABC):
    def __init__(self, config: Any, tokens: TokenMap, translator: Translator | None, temperature: float) -> None:
        self._config, self._tokens, self.translator, self._temperature = config, tokens, translator, temperature

    @abc.abstractmethod
    def _gather_last_layer(self, columns: list[int]) -> list[Tensor]:
        """Return these rows of the last layer's weight, and of its bias if it has one, whole on this rank."""

    @abc.abstractmethod
    def _run(self, rows: Sequence[TokenRow], spare: Sequence[TokenRow], reading: Reading) -> None:
        """Pass the rows through the model. For each micro-batch, call `take_states` and `read_responses`."""

    @abc.abstractmethod
    def free(self) -> None:
        """Let go of the weights. The teacher reads nothing afterwards."""

    def gather_head(self) -> Head:
        """Return the last layer, in the student's token ids. All ranks call this."""
        weight, *bias = self._gather_last_layer(self._tokens.columns())
        return Head(weight, bias[0] if bias else None, *find_logit_changes(self._config), self._temperature)

    def read(
        self, rows: Sequence[TokenRow], head: Head, keeps_hidden: bool = False, spare: Sequence[TokenRow] = ()
    ) -> list[TeacherOutput]:
        """Return an output for each row. All ranks call this; one without rows passes a `spare` row in their place."""
        reading = self._begin_reading(rows, head, keeps_hidden)
        self._run(list(map(self._readable, rows)), list(map(self._readable, spare)), reading)
        return [reading.outputs[number] for number in range(len(rows))]

    def _begin_reading(self, rows: Sequence[TokenRow], head: Head, keeps_hidden: bool) -> Reading:
        return Reading(rows, head, keeps_hidden, self._tokens.columns(), self._config.architectures[0])

    def _readable(self, row: TokenRow) -> TokenRow:
        tokens = self._tokens
        return replace(row, prompt=tokens.readable(row.prompt, True), response=tokens.readable(row.response, False))
