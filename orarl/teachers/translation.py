"""Lets a teacher with another tokenizer judge the student's tokens (Niu et al., arXiv 2606.09456).

The teacher reads a response's text in its own tokens. Both sequences are cut wherever they have covered the same whole
characters, which gives pairs of chunks. The two ends of a turn are a pair of their own:

    student   un  believ  able  !  <end>
    teacher   unbe  lievable    !  </s>
    chunk     0                 1  2
"""

import enum
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from orarl.models.passes.packing import TokenRow
from orarl.models.turns import ANY_CHAT, find_stop_ids, find_turn_end, has_template, render_prompt
from orarl.tasks.formats import THINK

Ints = NDArray[np.int64]

LONGEST_CHUNK = 6  # tokens, on either side. One log-prob says too little about each token of a longer chunk.
_NO_TEXT = b"\xff"  # stands for an id that only pads the vocabulary. It is no valid UTF-8, so its chunk does not train.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level tokenizer writes these bytes as themselves, and the others as the characters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


class Gap(enum.IntEnum):
    """Why a chunk does not train."""

    NONE = 0
    LONG = 1
    UNREADABLE = 2
    CUT = 3
    BEYOND = 4


CAUSES = {
    Gap.LONG: f"lie in chunks of over {LONGEST_CHUNK} tokens, because the two tokenizers cut this text too differently",
    Gap.UNREADABLE: "are no valid text, are unknown to the teacher's tokenizer, or share a chunk with a tool's output",
    Gap.CUT: "end a response that data.max_response_length cut off",
    Gap.BEYOND: "lie beyond the teacher's context",
}


@dataclass(frozen=True, eq=False)
class Translation:
    row: TokenRow  # as the teacher reads it
    student_chunks: Ints  # the number of each response token's chunk
    teacher_chunks: Ints
    gaps: Ints  # a `Gap` for each chunk

    def sum_by_chunk(self, teacher_log_probs: Tensor) -> Tensor:
        """Return for each of the student's tokens the teacher's log-prob of its whole chunk."""
        sums = np.bincount(self.teacher_chunks, teacher_log_probs.double().numpy(), len(self.gaps))
        return torch.from_numpy(sums[self.student_chunks]).float()

    def find_gaps(self, is_sampled: Tensor) -> Tensor:
        """Return a `Gap` for each of the student's tokens. A chunk trains only if the student sampled all of it."""
        has_other = np.bincount(self.student_chunks, ~is_sampled.cpu().numpy(), len(self.gaps)) > 0
        return torch.from_numpy(np.where(has_other, Gap.UNREADABLE, self.gaps)[self.student_chunks])


class Translator:
    def __init__(self, student: Any, teacher: Any, template_options: Mapping[str, Any], context: float) -> None:
        """Each model has a `tokenizer` and a `generation_config`. `context` is the most that the teacher reads."""
        self.tokenizer, self._context = teacher.tokenizer, context
        self._options = {name: value for name, value in template_options.items() if name != "chat_template"}
        self.has_template = has_template(teacher.tokenizer, self._options)
        self._bytes = _list_bytes(student.tokenizer)
        self._sizes = np.array(list(map(len, self._bytes)))
        self._stop_ids = sorted(find_stop_ids(student.tokenizer, student.generation_config))
        self.end = find_turn_end(teacher.tokenizer, teacher.generation_config, self._options).token_id
        self._student_thinks = has_template(student.tokenizer, template_options) and _opens_think_block(
            render_prompt(student.tokenizer, ANY_CHAT, template_options, "A prompt of one question")
        )
        # A copy without a post-processor adds no token, and leaves white space inside the offsets.
        self._encoder = Tokenizer.from_str(teacher.tokenizer.backend_tokenizer.to_str())
        self._encoder.post_processor = None
        self._encoder.no_truncation()
        self._encoder.no_padding()
        unknown = teacher.tokenizer.unk_token_id
        self._unknown = -1 if unknown in (None, self.end) else unknown

    def encode_prompt(self, messages: Any, where: str) -> list[int]:
        """Return a chat in the teacher's template. It ends inside a think block exactly if the student's does."""
        text = render_prompt(self.tokenizer, messages, self._options, where)
        if self._student_thinks and not _opens_think_block(text):
            text += f"{THINK}\n"
        elif _opens_think_block(text) and not self._student_thinks:
            text = text.rstrip().removesuffix(THINK)
        return self.encode(text)

    def encode(self, text: str) -> list[int]:
        return list(self._encoder.encode(text).ids)

    def translate(self, row: TokenRow, prompt: Sequence[int] | None) -> Translation:
        """`prompt` is the teacher's own. Without one, the teacher reads the text of the student's."""
        if prompt is None:
            prompt = self.encode(self._spell(row.prompt.cpu().numpy())[0].decode(errors="replace"))
        response = row.response.cpu().numpy()
        ends = np.flatnonzero(np.isin(response, self._stop_ids))  # A dialogue has several.
        end_of_turn = np.array([self.end]), np.zeros(1, int), np.zeros(1, int), np.zeros(1, int)
        pieces, start, before = [], 0, prompt[-1]
        for end in (*ends.tolist(), len(response)):
            if end > start:
                pieces.append(self._align(response[start:end], before))
            pieces += [end_of_turn] * (end < len(response))
            start, before = end + 1, self.end
        firsts = np.cumsum([0, *(len(gaps) for *_, gaps in pieces[:-1])])
        ids, gaps = (np.concatenate([piece[place] for piece in pieces]) for place in (0, 3))
        ours, theirs = (np.concatenate([p[place] + n for p, n in zip(pieces, firsts, strict=True)]) for place in (1, 2))

        if response[-1] not in self._stop_ids:  # The text would go on, so the teacher may cut its end wrongly.
            gaps[-1] = Gap.CUT
        room = int(min(max(self._context - len(prompt), 1), len(ids)))
        gaps[theirs[room:]] = Gap.BEYOND
        return Translation(TokenRow(torch.tensor(prompt), torch.from_numpy(ids[:room])), ours, theirs[:room], gaps)

    def _spell(self, ids: Ints) -> tuple[bytes, Ints]:
        """Return the text of the student's tokens, and the byte at which each ends."""
        known = np.minimum(ids, len(self._bytes) - 1)
        return b"".join(map(self._bytes.__getitem__, known.tolist())), self._sizes[known].cumsum()

    def _align(self, tokens: Ints, before: int) -> tuple[Ints, Ints, Ints, Ints]:
        """Return the teacher's ids for a part of one turn, the chunk of each token on both sides, and the gaps."""
        raw, our_ends = self._spell(tokens)
        codes = np.frombuffer(raw.decode(errors="surrogateescape").encode("utf-32-le", "surrogatepass"), np.uint32)
        # Each of these stands for one byte, which the teacher reads as U+FFFD.
        is_invalid = (codes >= 0xDC80) & (codes <= 0xDCFF)
        widths = np.where(is_invalid, 1, 1 + np.searchsorted([0x7F, 0x7FF, 0xFFFF], codes))
        byte_at = np.concatenate([[0], widths.cumsum()])  # by character
        ids, spans = self._encode(
            np.where(is_invalid, 0xFFFD, codes).astype("<u4").tobytes().decode("utf-32-le"), before
        )

        their_ends = byte_at[spans[:, 1]]
        is_whole = np.append(spans[:-1, 1] <= spans[1:, 0], False)  # The tokens of one character share its span.
        cuts = np.append(their_ends[is_whole & np.isin(their_ends, our_ends[:-1], kind="table")], len(raw))
        ours, theirs = np.searchsorted(cuts, our_ends), np.searchsorted(cuts, their_ends)

        our_sizes, their_sizes = (np.bincount(chunks, minlength=len(cuts)) for chunks in (ours, theirs))
        gaps = np.where(np.maximum(our_sizes, their_sizes) > LONGEST_CHUNK, Gap.LONG, Gap.NONE)
        gaps[theirs[ids == self._unknown]] = Gap.UNREADABLE
        gaps[np.searchsorted(cuts, byte_at[1:][is_invalid])] = Gap.UNREADABLE
        if not spans[:, 1].any():  # The teacher's tokenizer drops all of the text.
            gaps[:] = Gap.UNREADABLE
        return ids, ours, theirs, gaps

    def _encode(self, text: str, before: int) -> tuple[Ints, Ints]:
        """Return the ids and each one's span of characters, as the text is cut after the token `before`.

        On its own, a SentencePiece tokenizer would put a space in front of it.
        """
        for lead in (self._encoder.decode([before], skip_special_tokens=False), ""):
            encoded = self._encoder.encode(lead + text)
            spans = np.array(encoded.offsets, np.int64).reshape(-1, 2) - len(lead)
            is_text = spans[:, 1] > 0
            if is_text.any() and spans[is_text, 0].min() >= 0:  # No token joins the two.
                return np.array(encoded.ids)[is_text], spans[is_text]
        return np.array([self.end]), np.zeros((1, 2), np.int64)


def describe_gaps(counts: Mapping[int, int]) -> str | None:
    """Return why so few tokens train, if fewer than half of a fair number do. `counts` has the tokens by `Gap`."""
    total, lost = sum(counts.values()), Counter({Gap(kind): count for kind, count in counts.items() if kind})
    if total < 64 or 2 * lost.total() <= total:
        return None
    [(cause, count)] = lost.most_common(1)
    judged = total - lost.total()
    return f"The teacher can judge only {judged} of the step's {total} sampled tokens: {count} {CAUSES[cause]}."


def _opens_think_block(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def _list_bytes(tokenizer: Any) -> list[bytes]:
    """Return the bytes of each id. One more entry serves all higher ids."""
    backend, lead = tokenizer.backend_tokenizer, tokenizer.encode("a", add_special_tokens=False)[-1]
    ids, start = range(max(tokenizer.get_vocab().values()) + 1), len(backend.decode([lead]))
    # A decoder may drop a space from the first token, so each one follows another.
    texts = backend.decode_batch([[lead, id_] for id_ in ids], skip_special_tokens=False)

    def spell(id_: int, text: str) -> bytes:
        name = backend.id_to_token(id_) or ""
        if "\ufffd" in text and (byte := _BYTE_TOKEN.fullmatch(name)):  # It is a part of a character.
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and _BYTE_OF.keys() >= set(name):
            return bytes(map(_BYTE_OF.__getitem__, name))
        return text[start:].encode() or _NO_TEXT

    return [*map(spell, ids, texts), _NO_TEXT]
