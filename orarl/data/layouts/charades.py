"""Charades-STA: lines of `VIDEO start end##sentence`."""

from collections.abc import Iterator

from orarl.data.layouts.layout import Layout
from orarl.data.readers.text_files import Progress, open_text, read_lines
from orarl.data.records import Record
from orarl.data.sources import Source
from orarl.errors import excerpt


def _read(source: Source, progress: Progress | None) -> Iterator[Record]:
    with open_text(source.input, progress) as file:
        for number, line in enumerate(read_lines(source.input, file), 1):
            head, mark, sentence = line.lstrip("\ufeff").partition("##")
            if mark and len(words := head.split()) == 3:
                yield Record(number, f"line {number}", {"video": words[0], "answer": words[1:], "question": sentence})
            elif line.strip():
                yield Record(
                    number, f"line {number}", None, f"{excerpt(line.strip())} is not `VIDEO start end##sentence`"
                )


LAYOUT = Layout(_read, task="temporal_grounding", names_media_by_id=True)
