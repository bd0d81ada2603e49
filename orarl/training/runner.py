"""What a host's worker must provide so that the terms and the guards can run on it.

A host implements `Runner` and `Batch`. The terms and the guards implement `Loss`.
"""

import abc
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from orarl.models.passes.architectures import rotary_settings
from orarl.models.passes.packing import TokenRow
from orarl.models.passes.response_head import Reader
from orarl.training.rows import Row

# Named values of a micro-batch. Each has one entry for each response token, with the rows laid end to end.
Values = dict[str, Tensor]


class Loss(abc.ABC):
    reads_logits = False  # whether the host must call `reader`

    def reader(self, rows: Sequence[Row]) -> Reader:
        """Return the function that reads a micro-batch's logits. What it returns joins the micro-batch's values."""
        raise NotImplementedError

    @abc.abstractmethod
    def __call__(self, rows: Sequence[Row], values: Values) -> Tensor:
        """Return the loss of one micro-batch, whose `values` always hold `log_probs`.

        In the batch of an update they also hold `old_log_probs`, `response_mask`, any `rollout_is_weights`, and
        `policy`, which is the host's own loss as a scalar.
        """


class Batch(abc.ABC):
    """One rank's rows in the host's format, ready for a pass of the model."""

    rows: list[Row]
    temperature: float
    columns: Mapping[str, Tensor]  # the inputs of the host's own loss, such as `advantages`, by row and token

    @abc.abstractmethod
    def run(self, loss: Loss, one_row_at_a_time: bool = False) -> None:
        """Pass the rows through the model, and add the loss's gradient if the batch trains. All ranks call this."""


class Runner(abc.ABC):
    """The model that trains, on one rank."""

    model_config: Any  # the model's transformers config
    optimizer: Any
    optimizer_step: Callable[[], float | None]  # the host's own, which returns the gradient's norm
    device: torch.device
    group: Any  # the data-parallel ranks, over which the host averages the gradient
    dp_rank: int  # this rank's number in that group
    dp_size: int
    is_fsdp = True  # verl's other engines can neither run a batch again nor refuse a bad gradient before they step
    scales_loss = False  # in float16 the host looks for a loss scale by letting some gradients overflow
    skipped_updates = 0

    @abc.abstractmethod
    def make_batch(
        self, rows: Sequence[Row], *, trains: bool, temperature: float = 1.0, spare: Sequence[TokenRow] = ()
    ) -> Batch:
        """Make a batch for a pass of our own. All ranks call this, with or without rows. See `even_out`."""

    @abc.abstractmethod
    def read_media(self, media: Any) -> dict[str, Any]:
        """Return the processor's outputs for the `media` of an `EncodedDemonstration`."""

    @abc.abstractmethod
    def watch_embeddings(self, hook: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
        """Make `hook` a forward hook of the model's input embeddings, for the length of a `with` block."""

    @abc.abstractmethod
    def zero_grad(self) -> None: ...


class EvenRows(NamedTuple):
    rows: list[TokenRow]  # the given rows and then the padding
    micro_batch_size: int
    longest: int  # the most tokens in a row of any rank


def even_out(rows: Sequence[TokenRow], spare: Sequence[TokenRow], size: int, group: Any, device: Any) -> EvenRows:
    """Pad this rank's rows until all ranks have the same number of whole micro-batches, of at most `size` rows.

    With sharded weights every pass is a collective call, so no rank may make fewer. Padding copies the shortest row,
    or a `spare` row on a rank that has none, so that it passes through a vision tower if the others' rows do.
    """
    blank = TokenRow(torch.tensor([0]), torch.tensor([0]))
    padding = min(rows or spare, key=lambda row: len(row.tokens), default=blank)
    most = torch.tensor([max(len(rows), 1), max(len(row.tokens) for row in (*rows, padding))], device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX, group)
    count, longest = most.tolist()
    size = min(size, count)
    missing = size * math.ceil(count / size) - len(rows)
    return EvenRows([*rows, *[padding] * missing], size, longest)


def position_ids(row: TokenRow, config: Any) -> Tensor:
    """Return a row's position ids for the model with this transformers config, in the shape that both hosts use."""
    if row.media and row.positions is not None:
        return row.positions
    has_axes = "mrope_section" in rotary_settings(config)
    positions = torch.arange(len(row.prompt) + len(row.response))
    return positions.repeat(4, 1) if has_axes else positions  # the axes: text, time, height and width
