"""Tells whether two prompts are the same, and whether one gives away a prompt that is meant for evaluation."""

import hashlib
import unicodedata
from collections.abc import Sequence

from orarl.data.media import MARKER, Media, MediaSet


def identify(question: str, media: Sequence[Media] = (), task: str = "") -> bytes:
    """Return a digest that prompts share if they differ only in case, spacing, markers or the names of their files."""
    words = unicodedata.normalize("NFC", MARKER.sub(" ", question)).casefold().split()
    parts = [task, " ".join(words), *[item.identity for item in media]]
    return hashlib.blake2b("\0".join(parts).encode(errors="surrogatepass"), digest_size=16).digest()


class Prompts:
    """Prompts for evaluation. Another prompt overlaps one if they share a file or, having no media, a question."""

    def __init__(self) -> None:
        self._media = MediaSet()
        self._questions: dict[bytes, str] = {}

    def add(self, question: str, media: Sequence[Media], where: str) -> None:
        for item in media:
            self._media.add(item, where)
        if not media:
            self._questions.setdefault(identify(question), where)

    def find(self, question: str, media: Sequence[Media]) -> str | None:
        """Return a clause that says what the prompt shares and with which, or None."""
        for item in media:
            if where := self._media.find(item):
                return f"{item} is also in {where}"
        where = self._questions.get(identify(question)) if self._questions and not media else None
        return None if where is None else f"its question is also in {where}"
