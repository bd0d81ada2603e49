"""Micro-batches of whole groups, whose size is the tokens that they compute and not their rows."""

from collections.abc import Sequence

from orarl.integrations.passes.packing import TokenRow, find_firsts

Rows = list[int]


def tokens_of_micro_batch(rows: Sequence[TokenRow], size: int) -> int:
    """What `size` rows on the plain path hold when the longest is among them, and so what memory allows."""
    lengths = [len(row.prompt) + len(row.response) for row in rows]
    return max(lengths) + round((size - 1) * sum(lengths) / len(lengths))


class MicroBatcher:
    def __init__(self, rows: Sequence[TokenRow], budget: int, spare: float) -> None:
        """`budget` is in tokens. A group may pass it by its prompt's absent logits, each worth `spare` of one."""
        self._rows, self._firsts = rows, find_firsts(rows)
        groups: dict[int, Rows] = {}
        for number, first in enumerate(self._firsts):
            groups.setdefault(first.prompt, []).append(number)
        pieces = [piece for group in groups.values() for piece in self._cut(group, budget * (1 + spare), 1 + spare)]

        self.batches: list[Rows] = []
        room: list[int] = []
        for piece in sorted(pieces, key=self.tokens, reverse=True):
            size, kind = self.tokens(piece), self._has_video(piece)
            fits = (n for n, batch in enumerate(self.batches) if size <= room[n] and self._has_video(batch) == kind)
            if (place := next(fits, len(room))) == len(room):
                self.batches.append([])
                room.append(budget)
            self.batches[place] += piece
            room[place] -= size

    def spread(self, count: int) -> list[Rows]:
        """As `count` micro-batches, since all ranks must run as many. A group is cut only if none holds two."""
        batches = list(self.batches)
        while len(batches) < count:
            batch = max(batches, key=lambda batch: (bool(self._bounds(batch)), len(batch) > 1, self.tokens(batch)))
            cut = min(self._bounds(batch) or [len(batch) // 2], key=lambda place: abs(2 * place - len(batch)))
            batches.remove(batch)
            batches += batch[:cut], batch[cut:]
        return sorted(batches, key=self.tokens, reverse=True)  # ranks wait for each other at every layer

    def tokens(self, rows: Rows) -> int:
        prompts, responses = ({self._firsts[row][part] for row in rows} for part in (0, 1))
        return sum(len(self._rows[n].prompt) for n in prompts) + sum(len(self._rows[n].response) for n in responses)

    def _cut(self, group: Rows, most: float, response_weight: float) -> list[Rows]:
        pieces: list[Rows] = []
        piece_of: dict[int, Rows] = {}  # by response, so that a repeat joins its first
        used = most
        for number in group:
            row, first = self._rows[number], self._firsts[number].response
            if first == number:
                if not pieces or used + response_weight * len(row.response) > most:
                    pieces.append([])
                    used = len(row.prompt)
                piece_of[number] = pieces[-1]
                used += response_weight * len(row.response)
            piece_of[first].append(number)
        return pieces

    def _bounds(self, batch: Rows) -> list[int]:
        prompts = [self._firsts[row].prompt for row in batch]
        return [place for place in range(1, len(batch)) if prompts[place] != prompts[place - 1]]

    def _has_video(self, rows: Rows) -> bool:
        """A model calls its vision tower once for images and once for videos, and sharded ranks must call it alike."""
        return "pixel_values_videos" in (self._rows[rows[0]].media or ())
