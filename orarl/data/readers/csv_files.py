"""Streams the records of CSV and TSV files.

The standard library parses them, with the delimiter that splits the header into columns we know. `csv.Sniffer` does
not serve, because it fails on a title above the header and takes the apostrophes of a question for quotes.
"""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from orarl.data.readers.text_files import MAX_RECORD, read_lines
from orarl.data.records import Record, field_name
from orarl.errors import OraRLError

MAX_COLUMNS = 10_000
_HEADER_WITHIN = 20  # lines, which leaves room for a title above it


def read_csv(path: Path, columns: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = read_lines(path)
    first_lines = list(itertools.islice(lines, _HEADER_WITHIN))
    header_line, delimiter, header = _find_header(path, first_lines, columns)
    names = [field_name(cell) for cell in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise OraRLError(f"{path} has two columns named {twice[0]}.")

    lines = itertools.chain(first_lines[header_line:], lines)
    if delimiter == "\t":
        lines = _quote_unquoted_rows(lines, tabs=len(names) - 1)
    is_spaced = any(cell.startswith(" ") for cell in header[1:])  # as in `prompt, response`
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = header_line + 1
    try:
        for row in rows:
            if any(map(str.strip, row[len(names) :])):
                yield Record(line, f"line {line}", None, "it has more cells than the header. Quote its text")
            elif any(map(str.strip, row)) and row != header:  # Files joined with `cat` repeat the header.
                yield Record(line, f"line {line}", {name: cell for name, cell in zip(names, row, strict=False) if name})
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise OraRLError(f"{path}, line {line} is not valid CSV: {error}.") from None


def find_delimiter(path: Path, columns: Collection[str]) -> str:
    return _find_header(path, list(itertools.islice(read_lines(path), _HEADER_WITHIN)), columns)[1]


def _find_header(path: Path, lines: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the last line, the delimiter and the cells of the first row that names the most of `columns`.

    The title `Query;;` names a column too, so a row with several cells is preferred: `Video;Query;Start`.
    """
    best_rank, best = (0, False), None
    for delimiter in ",;\t":
        rows = csv.reader(lines, delimiter=delimiter)
        for row in rows:
            known = {field_name(cell) for cell in row[: MAX_COLUMNS + 1] if len(cell) < 100}.intersection(columns)
            rank = len(known), len(row) - row.count("") > 1
            if known and rank > best_rank:
                best_rank, best = rank, (rows.line_num, delimiter, row)
    if best is None and any(sum(map(line.count, ",;\t")) >= MAX_COLUMNS for line in lines[:1]):
        raise OraRLError(f"{path}, line 1: a table may have at most {MAX_COLUMNS:,} columns.")
    if best is None:
        raise OraRLError(f"{path} has no header with a column named {' or '.join(columns)}.")
    if len(best[2]) > MAX_COLUMNS:
        raise OraRLError(f"{path}, line {best[0]}: a table may have at most {MAX_COLUMNS:,} columns.")
    return best


def _quote_unquoted_rows(lines: Iterator[str], tabs: int) -> Iterator[str]:
    """Quote the rows of a TSV whose quotes are plain text, as scripts write them and spreadsheets do not.

    The cell `"Stop" he says` is not valid CSV, and no dialect reads both it and a spreadsheet's quoted cells. So a
    line that has all its tabs and does not parse is quoted here, unless its last cell goes on in the next line.
    """
    is_in_cell = False
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        if is_in_cell:
            is_in_cell = line.count('"') % 2 == 0
        elif '"' in line and not _is_valid_tsv(line):
            text = line.rstrip("\n")
            goes_on = _is_valid_tsv(text + '"') and following and following.count("\t") != tabs
            if goes_on or line.count("\t") != tabs:
                is_in_cell = True
            else:
                line = "\t".join('"' + cell.replace('"', '""') + '"' for cell in text.split("\t")) + "\n"
        yield line


def _is_valid_tsv(line: str) -> bool:
    try:
        return bool(list(csv.reader([line], delimiter="\t", strict=True)))
    except csv.Error:
        return False
