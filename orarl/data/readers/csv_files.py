"""CSV, TSV and Parquet, read a row at a time."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from orarl.data.readers import text_files
from orarl.data.readers.text_files import Progress
from orarl.data.records import Record, field_name
from orarl.errors import OraRLError

_HEADER_WITHIN = 20  # lines, for a title above it


def read_csv(path: Path, columns: Collection[str], progress: Progress | None = None) -> Iterator[Record]:
    """`columns` mark the header: it has at least one of them."""
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_RECORD))
    with text_files.open_text(path, progress) as file:
        lines = text_files.read_lines(path, file)
        first = list(itertools.islice(lines, _HEADER_WITHIN))
        above, delimiter, header = _find_header(path, first, columns)
        names = [field_name(cell) for cell in header]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise OraRLError(f"{path} has two columns named {twice[0]}.")

        is_spaced = any(name.startswith(" ") for name in header[1:])  # as in `prompt, response`
        lines = itertools.chain(first[above:], lines)
        if delimiter == "\t":
            lines = _quote_plain_lines(lines, len(names) - 1)
        rows, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True), above + 1
        try:
            for row in rows:
                if any(map(str.strip, row[len(names) :])):
                    yield Record(line, f"line {line}", None, "it has more cells than the header. Quote its text")
                elif any(map(str.strip, row)) and row != header:  # files joined with `cat` repeat it
                    yield Record(
                        line, f"line {line}", {name: cell for name, cell in zip(names, row, strict=False) if name}
                    )
                line = above + rows.line_num + 1
        except csv.Error as error:
            raise OraRLError(f"{path}, line {line} is not valid CSV: {error}.") from None


def _quote_plain_lines(lines: Iterator[str], tabs: int) -> Iterator[str]:
    """Spreadsheets quote a TSV's cells, and scripts do not. In a whole row that is not valid so, quotes are text."""
    is_in_cell = False
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        if is_in_cell:
            is_in_cell = line.count('"') % 2 == 0
        elif '"' in line and not _is_valid_tsv(line):
            goes_on = _is_valid_tsv(line.rstrip("\n") + '"') and following and following.count("\t") != tabs
            if line.count("\t") == tabs and not goes_on:
                line = "\t".join('"' + cell.replace('"', '""') + '"' for cell in line.rstrip("\n").split("\t")) + "\n"
            else:
                is_in_cell = True
        yield line


def _is_valid_tsv(line: str) -> bool:
    try:
        return bool(list(csv.reader([line], delimiter="\t", strict=True)))
    except csv.Error:
        return False


def _find_header(path: Path, lines: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    """The line on which it ends, its delimiter and its cells. A title may be a column's name, but has fewer of them."""
    best, found = (0, 0), None
    for delimiter in ",;\t":
        rows = csv.reader(lines, delimiter=delimiter)
        for row in rows:
            known = len({field_name(cell) for cell in row if len(cell) < 100}.intersection(columns))
            if known and (rank := (known, sum(map(bool, row)) > 1)) > best:
                best, found = rank, (rows.line_num, delimiter, row)
    if found is None:
        raise OraRLError(f"{path} has no header with a column named {' or '.join(columns)}.")
    return found
