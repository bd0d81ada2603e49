"""Rows that share a prompt, and statistics over them without a loop over groups.

A *group* is the rows with one id, adjacent or not. At most one is its *oracle*; the policy sampled the others.
"""

import itertools
import operator
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orarl.errors import OraRLError

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Flags = NDArray[np.bool_]


def as_column(name: str, values: Any, rows: int | None = None, dtype: type = np.float64) -> NDArray[Any]:
    """Turn a list, array or tensor into a one-dimensional array. If `rows` is given, it must have that length."""
    if hasattr(values, "detach"):  # a tensor, on any device; NumPy has no bfloat16
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    try:
        column: NDArray[Any] = np.asarray(values, dtype=dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise OraRLError(f"{name} must hold one number per row: {error}") from None
    if column.ndim != 1 or rows not in (None, len(column)):
        expected = "" if rows is None else f" ({rows})"
        raise OraRLError(f"{name} must have one entry per row{expected}, but its shape is {column.shape}.")
    return column


@dataclass(frozen=True)
class Groups:
    """Which group each row is in. Statistics map (rows,) to (groups,); `stat[groups.of_row]` maps them back."""

    ids: list[Hashable]
    of_row: Ints
    is_oracle: Flags

    @classmethod
    def from_rows(cls, group_ids: Any, is_oracle: Any) -> "Groups":
        """Number the groups by first appearance, and refuse one with two oracles or no policy row."""
        row_ids = group_ids.tolist() if hasattr(group_ids, "tolist") else group_ids
        try:
            row_ids = list(row_ids)
            if any(hasattr(kind, "item") for kind in set(map(type, row_ids))):  # tensors hash by identity
                row_ids = [id_.item() if hasattr(id_, "item") else id_ for id_ in row_ids]
            numbers = dict(zip(dict.fromkeys(row_ids), itertools.count(), strict=False))
        except TypeError as error:
            raise OraRLError(f"group_ids must hold one string or number per row: {error}") from None
        if not numbers:
            raise OraRLError("The batch has no rows.")
        if None in numbers or any(map(operator.ne, numbers, numbers)):
            raise OraRLError("group_ids holds None or NaN, but every row needs a group.")
        flags = as_column("is_oracle", is_oracle, len(row_ids))
        if not ((flags == 0) | (flags == 1)).all():
            raise OraRLError("is_oracle must hold only true and false, or 1 and 0.")

        of_row = np.fromiter(map(numbers.__getitem__, row_ids), np.intp, len(row_ids))
        groups = cls(list(numbers), of_row, flags == 1)
        groups.refuse(groups.sum(groups.is_oracle) > 1, "has more than one oracle row")
        groups.refuse(groups.policy.sizes == 0, "has an oracle but no sampled row, so no baseline")
        return groups

    def refuse(self, faulty: Flags, reason: str) -> None:
        """Raise for the first group that `faulty`, of shape (groups,), marks."""
        if faulty.any():
            others = f" So do {faulty.sum() - 1} more." if faulty.sum() > 1 else ""
            raise OraRLError(f"Group {self.ids[faulty.argmax()]!r} {reason}.{others}")

    def finite_column(self, name: str, values: Any) -> Floats:
        """Return `values` as one float per row. NaN or infinity is an error that names the group."""
        column = as_column(name, values, len(self.of_row))
        self.refuse(self.sum(~np.isfinite(column)) > 0, f"has NaN or infinity in its {name}")
        return column

    def take(self, rows: Ints | Flags) -> "Groups":
        """Return the same groups with only `rows` in them."""
        return Groups(self.ids, self.of_row[rows], self.is_oracle[rows])

    @cached_property
    def policy(self) -> "Groups":
        return self.take(~self.is_oracle)

    @cached_property
    def sizes(self) -> Ints:
        return np.bincount(self.of_row, minlength=len(self.ids))

    @cached_property
    def has_oracle(self) -> Flags:
        return self.sum(self.is_oracle) > 0

    def sum(self, values: Floats | Flags) -> Floats:
        return np.bincount(self.of_row, values, minlength=len(self.ids)).astype(np.float64, copy=False)

    def mean(self, values: Floats) -> Floats:
        return self.sum(values) / self.sizes

    def max(self, values: Floats) -> Floats:
        highest = np.full(len(self.ids), -np.inf)
        np.maximum.at(highest, self.of_row, values)
        return highest

    def span(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the lowest and the highest value of each row's group. If they are equal, the highest is 1 more."""
        lowest, highest = -self.max(-values)[self.of_row], self.max(values)[self.of_row]
        return lowest, np.where(highest > lowest, highest, lowest + 1)

    def rms(self, values: Floats) -> Floats:
        return np.sqrt(self.mean(values**2))

    def sd(self, values: Floats) -> Floats:
        """Return the standard deviation with the divisor count - 1, which is 0 for a single value."""
        return np.sqrt(self.sum(self.centre(values) ** 2) / np.maximum(self.sizes - 1, 1))

    def oracle_value(self, values: Floats) -> Floats:
        """Return each group's value on its oracle row, or 0 if it has no oracle."""
        return self.sum(np.where(self.is_oracle, values, 0.0))

    def centre(self, values: Floats) -> Floats:
        """Subtract from each row its group's mean. Shifting by a member first makes equal values give exactly 0."""
        shifted = values - self.max(values)[self.of_row]
        return shifted - self.mean(shifted)[self.of_row]

    def oracle_means(self, stats: dict[str, Floats]) -> dict[str, float]:
        """Average each (groups,) statistic over the groups that have an oracle; 0 when none has."""
        count = max(self.has_oracle.sum(), 1)
        return {name: float(values[self.has_oracle].sum() / count) for name, values in stats.items()}
