"""Tells whether two prompts are the same, and whether one gives away a prompt that is meant for evaluation."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Sequence

from orarl.samples.media import MARKER, Clip, Media, fingerprint

_FOR_EVALUATION = re.compile(r"(?<![a-z])(?:mini)?(?:test|val(?:id(?:ation)?|[ab])?(?![a-z])|dev|eval|h[eo]ld.?out)")


def is_for_evaluation(split: object) -> bool:
    """Return whether a split has a name such as `test`, `testA` or `val_unseen`. `trainval` is for training."""
    return isinstance(split, str) and "train" not in split.lower() and bool(_FOR_EVALUATION.search(split.lower()))


def identify(question: str, media: Sequence[Media] = (), task: str = "", clips: Sequence[Clip] = ()) -> bytes:
    """Return a digest that prompts share if they differ only in spacing, markers or the names of their files."""
    words = unicodedata.normalize("NFC", MARKER.sub(" ", question)).split()
    return digest("\0".join([task, " ".join(words), *[item.identity for item in media], *map(repr, clips)]), 16)


def digest(text: str, size: int = 8) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()


def identify_question(turns: Sequence[str]) -> bytes:
    """Return the digest of what a prompt asks. In another letter case it would still give its answer away."""
    return identify("\n".join(turns).casefold())[:8]


def identify_answered(turns: Sequence[str]) -> Iterator[bytes]:
    """Yield the digests of the questions that a dialogue answers before its last one, with and without their past."""
    for place in range(len(turns) - 2):
        yield from {identify_question(turns[: place + 1]), identify_question([turns[place]])}


class Prompts:
    """Prompts for evaluation. Another prompt overlaps one if they share a file, or if it holds that one's question.

    A file is matched by its real path or its content, and never by its name: `00000001.jpg` is in every sequence.
    """

    def __init__(self) -> None:
        self._places: dict[object, str] = {}  # by a question's digest or a file's fingerprint
        self._sizes: set[int | None] = set()  # A file of any other size need not be read.

    def add(self, turns: Sequence[str], media: Sequence[Media], where: str) -> None:
        self._sizes.update(item.size for item in media)
        for key in map(fingerprint, media) if media else [identify_question(turns)]:
            self._places.setdefault(key, where)

    def find(self, turns: Sequence[str], media: Sequence[Media]) -> str | None:
        """Return a clause that says what the prompt shares and with which, or None."""
        for item in media:
            if item.size in self._sizes and (where := self._places.get(fingerprint(item))):
                return f"{item} is also in {where}"
        if self._places and not media and (where := self._places.get(identify_question(turns))):
            return f"its question is also in {where}"
        answered = filter(None, map(self._places.get, identify_answered(turns) if self._places else ()))
        return next((f"its earlier turns answer the question in {where}" for where in answered), None)
