"""Reads Charades-STA, whose lines are `VIDEO start end##sentence`."""

from collections.abc import Iterator

from orarl.data.readers.text_files import read_lines
from orarl.data.records import Record
from orarl.data.sources import Source
from orarl.errors import excerpt


def read_charades(source: Source) -> Iterator[Record]:
    for number, line in enumerate(read_lines(source.input), 1):
        head, mark, sentence = line.lstrip("\ufeff").partition("##")  # Files joined with `cat` keep their marks.
        words, place = head.split(), f"line {number}"
        if mark and len(words) == 3:
            yield Record(number, place, {"video": words[0], "answer": words[1:], "question": sentence})
        elif line.strip():
            yield Record(number, place, None, f"{excerpt(line.strip())} is not `VIDEO start end##sentence`")
