"""Whether a prompt gives away one that is meant for evaluation."""

from collections.abc import Sequence

from orarl.data.media import Media, MediaSet
from orarl.data.record_fields import identify


class Prompts:
    """A prompt overlaps these if it shares a file with one or, having no media, its question."""

    def __init__(self) -> None:
        self._media = MediaSet()
        self._questions: dict[bytes, str] = {}

    def add(self, question: str, media: Sequence[Media], where: str) -> None:
        for item in media:
            self._media.add(item, where)
        if not media:
            self._questions.setdefault(identify(question), where)

    def find(self, question: str, media: Sequence[Media]) -> str | None:
        """What it shares, and with which."""
        for item in media:
            if where := self._media.find(item):
                return f"{item} is also in {where}"
        where = self._questions.get(identify(question)) if self._questions and not media else None
        return None if where is None else f"its question is also in {where}"
