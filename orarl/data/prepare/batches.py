"""A source's rows converted in batches, which other processes can take. A batch is also a row group of the output."""

import functools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from orarl.data.media import fingerprint
from orarl.data.overlap import Prompts
from orarl.data.prepare.conversion import Converter
from orarl.data.prepare.parallel import map_in_order
from orarl.data.prepare.reading import LeftOut
from orarl.data.prepare.selection import Digests, digest_row
from orarl.data.prepare.spool import SPOOL_SCHEMA
from orarl.data.readers.text_files import Progress
from orarl.data.records import Record
from orarl.data.sources import NeedsSetting
from orarl.errors import OraRLError

ROWS, _BYTES = 4096, 8 << 20


class Batch(NamedTuple):
    rows: pa.RecordBatch  # the usable ones
    digests: list[Digests]
    left_out: list[tuple[int, str, str, str]]  # each one's line, place, kind and reason


def convert_source(
    converter: Converter, benchmarks: Prompts, finds_copies: bool, first_index: int, progress: Progress
) -> Iterator[Batch]:
    """`finds_copies` opens each media file, so that the selection takes its copies for one."""
    convert = functools.partial(_convert, converter, benchmarks, finds_copies)
    return map_in_order(convert, _pack(converter.reader.rows(progress), first_index))


def _pack(rows: Iterable[Record], first_index: int) -> Iterator[list[bytes]]:
    """Pickled one by one, which tells their size: a row may hold an image, or the masks of a whole video."""
    packed, size = [], 0
    for index, row in enumerate(rows, first_index):
        packed.append(pickle.dumps((index, *row)))
        size += len(packed[-1])
        if len(packed) == ROWS or size > _BYTES:
            yield packed
            packed, size = [], 0
    if packed:
        yield packed


def _convert(converter: Converter, benchmarks: Prompts, finds_copies: bool, packed: list[bytes]) -> Batch:
    usable, digests, left_out = [], [], []
    for index, *fields in map(pickle.loads, packed):
        row = Record(*fields)
        try:
            columns, identity, question, media, notes = converter.convert(row)
            if overlap := benchmarks.find(question, media):
                raise LeftOut("benchmark", overlap)
            _refuse_surrogates(columns)
            files = [fingerprint(item) if finds_copies else item.identity for item in media]
        except NeedsSetting as error:
            raise NeedsSetting(f"{converter.reader.source.input}, {row.place}: {error}") from None
        except ValueError as error:
            left_out.append((row.line, row.place, getattr(error, "kind", "unreadable"), str(error)))
        except (LookupError, TypeError, AttributeError, ArithmeticError) as error:  # as a user's task may raise
            raise OraRLError(f"{converter.reader.source.input}, {row.place}: reading it raised {error!r}.") from error
        else:
            columns["extra_info"]["index"] = index
            columns.update(line=row.line, place=row.place, notes=notes)
            usable.append(columns)
            digests.append(digest_row(identity, columns["reward_model"]["ground_truth"], files))
    return Batch(pa.RecordBatch.from_struct_array(pa.array(usable, pa.struct(SPOOL_SCHEMA))), digests, left_out)


def _refuse_surrogates(columns: dict[str, Any]) -> None:
    """JSON's escapes can spell text that is not Unicode, and Arrow would refuse the whole batch for it."""
    texts = [message["content"] for message in columns["prompt"]] + [columns["reward_model"]["ground_truth"]]
    texts += [value for value in columns["extra_info"].values() if type(value) is str]
    texts += [image["image"] for image in columns["images"]] + [video["video"] for video in columns["videos"]]
    "".join(texts).encode()
