"""Tells whether two prompts are the same, and whether one gives away a prompt that is meant for evaluation."""

import functools
import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from orarl.data.clips import Clip
from orarl.data.media import MARKER, Media, file_digest

_content_digest = functools.lru_cache(4096)(file_digest)


def identify(question: str, media: Sequence[Media] = (), task: str = "", clips: Sequence[Clip] = ()) -> bytes:
    """Return a digest that prompts share if they differ only in case, spacing, markers or the names of their files."""
    words = unicodedata.normalize("NFC", MARKER.sub(" ", question)).casefold().split()
    parts = [task, " ".join(words), *[item.identity for item in media], *map(repr, clips)]
    return hashlib.blake2b("\0".join(parts).encode(errors="surrogatepass"), digest_size=16).digest()


class Prompts:
    """Prompts for evaluation. Another prompt overlaps one if they share a file or, having no media, a question.

    A file is matched by its real path or its bytes, and never by its name: `00000001.jpg` is in every sequence.
    """

    def __init__(self) -> None:
        self._questions: dict[bytes, str] = {}
        self._files: dict[str, str] = {}  # where each is, by its identity or by the digest of its content
        self._unread: dict[int, list[Media]] = defaultdict(list)  # by size; read once a file of that size is sought

    def add(self, question: str, media: Sequence[Media], where: str) -> None:
        for item in media:
            if item.identity not in self._files:
                self._files[item.identity] = where
                if item.size:
                    self._unread[item.size].append(item)
        if not media:
            self._questions.setdefault(identify(question), where)

    def find(self, question: str, media: Sequence[Media]) -> str | None:
        """Return a clause that says what the prompt shares and with which, or None."""
        for item in media:
            if where := self._find_file(item):
                return f"{item} is also in {where}"
        where = self._questions.get(identify(question)) if self._questions and not media else None
        return None if where is None else f"its question is also in {where}"

    def _find_file(self, media: Media) -> str | None:
        if media.identity in self._files or media.size not in self._unread:
            return self._files.get(media.identity)
        while unread := self._unread[media.size]:
            known = unread.pop()
            self._files[_content_digest(known.path)] = self._files[known.identity]
        return self._files.get(_content_digest(media.path))
