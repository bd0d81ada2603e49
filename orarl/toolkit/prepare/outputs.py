"""Writes the files of one run, and accounts for every record: it trains, is held out, or is listed as left out.

The files are built in a folder beside the output, and then moved into place.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import filelock
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from orarl.errors import OraRLError, excerpt
from orarl.samples.sample import FORMAT_KEY, SCHEMA, read_metadata
from orarl.toolkit.prepare.conversion import Converter
from orarl.toolkit.prepare.own_reward import unpack
from orarl.toolkit.prepare.selection import Fate, Repeats
from orarl.toolkit.tally import Tally

SPOOL = ".spool"  # the suffix of the file in which the samples wait for the selection
_DRAFTS = ".orarl-"
_REASONS: dict[int, str] = {
    Fate.MEDIA_CAP: "its media have as many prompts as max_per_media allows",
    Fate.OVER_QUOTA: "its source's quota is full",
    Fate.SHARES_HELD_OUT_MEDIA: "it shares its media, question, dialogue or group with a held-out row",
}


class Outputs(NamedTuple):
    train: Path
    held_out: Path
    left_out: Path
    manifest: Path  # It is replaced last, so a manifest that exists describes the files beside it.

    @classmethod
    def beside(cls, train: Path) -> "Outputs":
        if train.suffix != ".parquet":
            raise OraRLError(f"--out must end in .parquet, which is how verl knows the format, and not {train}.")
        if train.name.endswith(".held_out.parquet"):
            raise OraRLError(f"--out cannot be {train}: that name is kept for the held-out rows of another output.")
        return cls(train, *map(train.with_suffix, (".held_out.parquet", ".left_out.jsonl", ".manifest.json")))

    def check(self, inputs: Iterable[Path]) -> None:
        """Raise if writing would replace anything but an earlier run's outputs."""
        existing = [path for path in self if path.exists()]
        for given in inputs:
            if given.exists() and any(path.samefile(given) for path in existing):
                raise OraRLError(f"The output would replace the input {given}. Choose another --out.")
        for path in existing:
            if not _is_ours(self.train if path == self.left_out else path):
                raise OraRLError(f"{path} exists, and orarl did not write it. Move it, or choose another --out.")

    @contextlib.contextmanager
    def drafts(self) -> Iterator["Outputs"]:
        """Yield the paths to write to. If the block succeeds, what it wrote replaces all the earlier outputs."""
        try:
            self.train.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned_drafts(self.train.parent)
            with tempfile.TemporaryDirectory(dir=self.train.parent, prefix=_DRAFTS) as folder, _lock(Path(folder)):
                drafts = Outputs(*(Path(folder, path.name) for path in self))
                yield drafts
                for draft in filter(Path.exists, drafts):
                    with draft.open("rb") as file:
                        os.fsync(file.fileno())
                self.manifest.unlink(missing_ok=True)
                self.held_out.unlink(missing_ok=True)  # Old held-out samples would leak into the new training file.
                for draft, path in zip(drafts, self, strict=True):
                    if draft.exists():
                        draft.replace(path)
        except OSError as error:
            raise OraRLError(f"Cannot prepare {self.train}: {error}") from None


def describe_sources(manifest: Mapping[str, Any]) -> Iterator[str]:
    for source in manifest["sources"]:
        count = sum(source["train"].values())
        yield f"\n{source['input']} ({source['layout']}): {count} of {source['rows']} rows will train."
        if count < (source["quota"] or 0):
            yield f"  That is short of its quota of {source['quota']}."
        for part, verb in (("left_out", "left out"), ("notes", "kept")):
            for kind, found in source[part].items():
                yield f"  {found['rows']} {verb}, {kind.replace('_', ' ')}. For example, {found['examples'][0]}."
        if unused := source.get("unused_columns"):
            yield f"  Columns that were not used: {', '.join(unused)}."
    yield ""


def describe_manifest(manifest: Mapping[str, Any], outputs: Outputs) -> Iterator[str]:
    yield from describe_sources(manifest)
    for source in manifest["benchmarks"]:
        yield f"Compared with {source['input']}: {source['rows']} rows, {source['rows_with_media']} of them with media."
    for part, file in manifest["files"].items():
        yield f"Wrote {getattr(outputs, part)} ({file['rows']} rows)."
    yield f"Wrote {outputs.manifest}."


def _lock(folder: Path) -> filelock.BaseFileLock:
    """Return the lock that a run holds on its drafts. The system releases it when the run is killed."""
    return filelock.FileLock(folder / "lock", timeout=0)


def _remove_abandoned_drafts(parent: Path) -> None:
    for spool in parent.glob(f"{_DRAFTS}*/*{SPOOL}"):
        with contextlib.suppress(OSError), _lock(spool.parent):  # A running or another user's run keeps its folder.
            shutil.rmtree(spool.parent)


def _is_ours(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError):
        if path.suffix == ".json":
            return FORMAT_KEY in json.loads(path.read_bytes())
    return FORMAT_KEY.encode() in read_metadata(path)


class Ledger:
    def __init__(self, converter: Converter, listing: TextIO) -> None:
        self.converter, self.file, self._listing = converter, str(converter.source.input), listing
        self.records = 0
        self.train: Counter[str] = Counter()  # by task
        self.held_out: Counter[str] = Counter()
        self.left_out, self.notes = Tally(), Tally()
        self.unread: set[str] = set()  # columns

    def leave_out(self, line: int, place: str, kind: str, reason: str) -> None:
        self.left_out.add(kind, f"{self.file}, {place}: {reason}")
        entry = {"file": self.file, "line": line, "place": place, "kind": kind, "reason": reason}
        self._listing.write(json.dumps(entry) + "\n")

    def describe(self) -> dict[str, Any]:
        kept: Any = {"train": dict(sorted(self.train.items())), "held_out": dict(sorted(self.held_out.items()))}
        findings = {"left_out": self.left_out.describe(), "notes": self.notes.describe()}
        kept |= {"labels": self.converter.labels} if "label" in self.train and self.converter.has_task else {}
        unread = sorted(self.unread | self.converter.hidden_columns)
        return {**self.converter.describe(), "rows": self.records, **kept, **findings, "unused_columns": unread}


def write_samples(
    batches: Iterable[Any], schema: Any, fates: Any, repeats: Repeats, ledger_of: Sequence[Ledger], outputs: Outputs
) -> None:
    """Write the samples as their fates say, and enter each in its source's ledger, `ledger_of[index]`."""
    repeated = dict.fromkeys(repeats.first[fates == Fate.DUPLICATE].tolist(), "")  # from index to place
    with contextlib.ExitStack() as stack:
        writers = {
            fate: stack.enter_context(pyarrow.parquet.ParquetWriter(path, schema, compression="zstd"))
            for fate, path in ((Fate.TRAIN, outputs.train), (Fate.HELD_OUT, outputs.held_out))
            if (fates == fate).any()
        }
        start = 0
        for batch in batches:
            own_fates, samples = fates[start : start + len(batch)], batch.select(SCHEMA.names)
            if repeats.truths or schema is not SCHEMA:
                rows = list(map(unpack, samples.to_pylist()))
                for index in repeats.truths.keys() & range(start, start + len(rows)):
                    rows[index - start]["reward_model"]["ground_truth"] = repeats.truths[index]
                samples = pa.RecordBatch.from_pylist(rows, schema)
            for fate, writer in writers.items():
                if len(chosen := samples.take(np.flatnonzero(own_fates == fate))):
                    writer.write(chosen)

            columns = [
                own_fates.tolist(),
                *batch.select(["data_source", "line", "place", "notes"]).to_pydict().values(),
            ]
            for index, (fate, task, line, place, notes) in enumerate(zip(*columns, strict=True), start):
                ledger = ledger_of[index]
                if index in repeated:
                    repeated[index] = f"{ledger.file}, {place}"
                if fate in writers:
                    (ledger.train if fate == Fate.TRAIN else ledger.held_out)[task] += 1
                    for kind, reason in notes:
                        ledger.notes.add(kind, f"{ledger.file}, {place}: {reason}")
                elif fate == Fate.CONFLICT:
                    one, other = map(excerpt, repeats.conflicts[repeats.first[index]])
                    ledger.leave_out(line, place, "conflict", f"its prompt has the annotations {one} and {other}")
                elif fate != Fate.DUPLICATE:
                    ledger.leave_out(line, place, Fate(fate).name.lower(), _REASONS[fate])
                elif index in repeats.absorbed and fates[repeats.first[index]] in writers:
                    reason = f"its annotation is another right answer to {repeated[repeats.first[index]]}"
                    ledger.notes.add("merged", f"{ledger.file}, {place}: {reason}")
                else:
                    ledger.leave_out(line, place, "duplicate", f"it repeats {repeated[repeats.first[index]]}")
            start += len(batch)
