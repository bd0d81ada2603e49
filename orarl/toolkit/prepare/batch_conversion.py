"""Converts a source's records in batches, which other processes can take. A batch becomes a Parquet row group."""

import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import pyarrow as pa

from orarl.errors import NeedsSetting, OraRLError
from orarl.samples.media import fingerprint
from orarl.samples.records import LeftOut, Record
from orarl.samples.sample import SCHEMA
from orarl.toolkit.overlap import Prompts, digest, identify, identify_answered, identify_question
from orarl.toolkit.prepare.conversion import Converted, Converter
from orarl.toolkit.prepare.selection import Digests

MOST_RECORDS, _MOST_BYTES = 4096, 8 << 20
_NOTES = pa.list_(pa.list_(pa.string()))
BATCH_SCHEMA = pa.schema([*SCHEMA, ("line", pa.int64()), ("place", pa.string()), ("notes", _NOTES)])
_MOST_PROCESSES = 4  # More would wait for the one process that reads and writes.

_function: Callable[[Any], Any]  # is set in each process of the pool


def _map_in_order(function: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    """Apply a function to a stream on several cores, in order and in bounded memory.

    The processes are forked, which is safe only on Linux, so `function` is never pickled. joblib does not serve,
    because its streaming pool starts new interpreters, which lack the tasks that a user registered and take half as
    much memory again.
    """
    first = list(itertools.islice(items, 2))
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES) if sys.platform == "linux" else 1
    if len(first) < 2 or processes < 2:
        yield from map(function, itertools.chain(first, items))
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_process, (function,))
    try:
        waiting = deque(pool.submit(_call, item) for item in first)  # `pool.map` would read the whole stream at once.
        for item in items:
            waiting.append(pool.submit(_call, item))
            if len(waiting) > 2 * processes:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool:
        raise OraRLError("A worker process was killed, perhaps for lack of memory. No output was changed.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_process(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the run.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.freeze()  # A collection would copy the parent's pages.
    gc.set_threshold(100_000)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)


class Batch(NamedTuple):
    samples: pa.RecordBatch  # from the usable records, in BATCH_SCHEMA
    digests: list[Digests]
    left_out: list[tuple[int, str, str, str]]  # the line, place, kind and reason of each other record
    unread: set[str]  # columns of which a record made no use


def convert_source(
    converter: Converter, benchmarks: Prompts, selects: bool, first_index: int, most_records: int
) -> Iterator[Batch]:
    """Return the batches. `selects` adds the digests by which samples are capped and held out."""
    convert = functools.partial(_convert, converter, benchmarks, selects)
    batches = _pack(converter.records(), first_index, most_records)
    # A user's reward function may hold a connection, which must not be shared by forked processes.
    return map(convert, batches) if converter.judge else _map_in_order(convert, batches)


def _pack(records: Iterable[Record], first_index: int, most_records: int) -> Iterator[list[bytes]]:
    """Pickle the records one by one, which tells their size: one may hold an image, or the masks of a whole video."""
    packed, size = [], 0
    for index, record in enumerate(records, first_index):
        packed.append(pickle.dumps((index, *record)))
        size += len(packed[-1])
        if len(packed) == most_records or size > _MOST_BYTES:
            yield packed
            packed, size = [], 0
    if packed:
        yield packed


def _convert(converter: Converter, benchmarks: Prompts, selects: bool, packed: list[bytes]) -> Batch:
    samples, digests, left_out = [], [], []
    for index, *fields in map(pickle.loads, packed):
        record = Record(*fields)
        try:
            sample, question, notes, *_ = converted = converter.convert(record)
            if overlap := benchmarks.find(question.texts, question.media):
                raise LeftOut("benchmark", overlap)
            _refuse_surrogates(sample)
            digests.append(_digest(converted, selects))
        except NeedsSetting as error:
            raise NeedsSetting(f"{converter.source.input}, {record.place}: {error}") from None
        except ValueError as error:
            left_out.append((record.line, record.place, getattr(error, "kind", "unreadable"), str(error)))
        except (LookupError, TypeError, AttributeError, ArithmeticError) as error:  # A user's task may raise these.
            raise OraRLError(f"{converter.source.input}, {record.place}: reading it raised {error!r}.") from error
        else:
            sample["extra_info"]["index"] = index
            samples.append(sample | {"line": record.line, "place": record.place, "notes": notes})
    table = pa.RecordBatch.from_struct_array(pa.array(samples, pa.struct(BATCH_SCHEMA)))
    return Batch(table, digests, left_out, converter.unread)


def _digest(converted: Converted, selects: bool) -> Digests:
    sample, question, _, clips, group = converted
    identity = identify(f"{question.system or ''} {question.whole_text}", question.media, sample["data_source"], clips)
    files = dict.fromkeys(fingerprint(item) if selects else item.identity for item in question.media)
    digests = Digests(identity, digest(sample["reward_model"]["ground_truth"]), b"".join(map(digest, files)))
    if not selects:
        return digests
    ties = (b"" if files else identify_question(question.texts)) + (b"" if group is None else digest(group))
    return digests._replace(ties=ties, answered=b"".join(identify_answered(question.texts)))


def _refuse_surrogates(sample: dict[str, Any]) -> None:
    """Raise for text that JSON's escapes can spell and UTF-8 cannot, for which Arrow would refuse the whole batch."""
    texts = [message["content"] for message in sample["prompt"]] + [sample["reward_model"]["ground_truth"]]
    texts += [value for value in sample["extra_info"].values() if type(value) is str]
    texts += [image["image"] for image in sample["images"]] + [video["video"] for video in sample["videos"]]
    "".join(texts).encode()
