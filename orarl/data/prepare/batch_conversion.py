"""Converts a source's records in batches, which other processes can take. A batch becomes a Parquet row group."""

import functools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from orarl.data.media import fingerprint
from orarl.data.overlap import Prompts, identify
from orarl.data.prepare.conversion import Converter
from orarl.data.prepare.parallel import map_in_order
from orarl.data.prepare.selection import Digests, digest_sample
from orarl.data.records import LeftOut, Record
from orarl.data.schema import SCHEMA
from orarl.errors import NeedsSetting, OraRLError

MOST_RECORDS, _MOST_BYTES = 4096, 8 << 20
BATCH_SCHEMA = pa.schema(
    [
        *SCHEMA,
        ("line", pa.int64()),
        ("place", pa.string()),
        ("notes", pa.list_(pa.list_(pa.string()))),
        ("clips", pa.list_(pa.list_(pa.float64()))),
    ]
)


class Batch(NamedTuple):
    samples: pa.RecordBatch  # from the usable records, in BATCH_SCHEMA
    digests: list[Digests]
    left_out: list[tuple[int, str, str, str]]  # the line, place, kind and reason of each other record
    unread: set[str]  # columns of which a record made no use


def convert_source(converter: Converter, benchmarks: Prompts, finds_copies: bool, first_index: int) -> Iterator[Batch]:
    """Return the batches. `finds_copies` opens each media file, so that the selection counts its copies as one file."""
    convert = functools.partial(_convert, converter, benchmarks, finds_copies)
    return map_in_order(convert, _pack(converter.records(), first_index))


def _pack(records: Iterable[Record], first_index: int) -> Iterator[list[bytes]]:
    """Pickle the records one by one, which tells their size: one may hold an image, or the masks of a whole video."""
    packed, size = [], 0
    for index, record in enumerate(records, first_index):
        packed.append(pickle.dumps((index, *record)))
        size += len(packed[-1])
        if len(packed) == MOST_RECORDS or size > _MOST_BYTES:
            yield packed
            packed, size = [], 0
    if packed:
        yield packed


def _convert(converter: Converter, benchmarks: Prompts, finds_copies: bool, packed: list[bytes]) -> Batch:
    samples, digests, left_out = [], [], []
    for index, *fields in map(pickle.loads, packed):
        record = Record(*fields)
        try:
            sample, question, notes, clips = converter.convert(record)
            if overlap := benchmarks.find(question.whole_text, question.media):
                raise LeftOut("benchmark", overlap)
            _refuse_surrogates(sample)
            files = [fingerprint(item) if finds_copies else item.identity for item in question.media]
        except NeedsSetting as error:
            raise NeedsSetting(f"{converter.source.input}, {record.place}: {error}") from None
        except ValueError as error:
            left_out.append((record.line, record.place, getattr(error, "kind", "unreadable"), str(error)))
        except (LookupError, TypeError, AttributeError, ArithmeticError) as error:  # A user's task may raise these.
            raise OraRLError(f"{converter.source.input}, {record.place}: reading it raised {error!r}.") from error
        else:
            sample["extra_info"]["index"] = index
            samples.append(sample | {"line": record.line, "place": record.place, "notes": notes, "clips": clips})
            identity = identify(question.whole_text, question.media, sample["data_source"], clips or ())
            digests.append(digest_sample(identity, sample["reward_model"]["ground_truth"], files))
    table = pa.RecordBatch.from_struct_array(pa.array(samples, pa.struct(BATCH_SCHEMA)))
    return Batch(table, digests, left_out, converter.unread)


def _refuse_surrogates(sample: dict[str, Any]) -> None:
    """Raise for text that JSON's escapes can spell and UTF-8 cannot, for which Arrow would refuse the whole batch."""
    texts = [message["content"] for message in sample["prompt"]] + [sample["reward_model"]["ground_truth"]]
    texts += [value for value in sample["extra_info"].values() if type(value) is str]
    texts += [image["image"] for image in sample["images"]] + [video["video"] for video in sample["videos"]]
    "".join(texts).encode()
