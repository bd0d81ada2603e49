"""Runs the stages: convert every record into a spool file, select among their digests, and write the chosen ones."""

import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orarl.errors import NeedsSetting, OraRLError
from orarl.samples.host_layouts import EASYR1, rewrite
from orarl.samples.media import file_digest
from orarl.samples.sample import FORMAT, FORMAT_KEY, SCHEMA
from orarl.toolkit.check.judge import OracleJudge
from orarl.toolkit.overlap import Prompts
from orarl.toolkit.prepare.batch_conversion import BATCH_SCHEMA, MOST_RECORDS, convert_source
from orarl.toolkit.prepare.benchmarks import add_benchmark, require_media
from orarl.toolkit.prepare.conversion import Converter
from orarl.toolkit.prepare.outputs import SPOOL, Ledger, Outputs, write_samples
from orarl.toolkit.prepare.own_reward import find_schema
from orarl.toolkit.prepare.selection import Candidates, Repeats, select
from orarl.toolkit.prepare.sources import Mixture


def prepare(mixture: Mixture, outputs: Outputs, judge: OracleJudge | None = None, enough: int | None = None) -> Any:
    """Write the outputs, and return their manifest. With `enough`, a source ends once it has that many usable rows."""
    outputs.check(source.input for source in (*mixture.sources, *mixture.benchmarks))
    converters = [Converter(source, mixture.trainer, judge) for source in mixture.sources]
    forbidden = Prompts()
    benchmarks = [add_benchmark(forbidden, source, mixture.sources) for source in mixture.benchmarks]

    with outputs.drafts() as drafts:
        with drafts.left_out.open("w", encoding="utf-8") as listing:
            ledgers = [Ledger(converter, listing) for converter in converters]
            spool = drafts.train.with_suffix(SPOOL)
            candidates = _convert(ledgers, forbidden, spool, bool(mixture.held_out or mixture.max_per_media), enough)
            if np.diff(candidates.media.ends).all():
                require_media(benchmarks)
            repeats = Repeats(_read_spool(spool), candidates, judge)
            fates = select(candidates, repeats.first, repeats.conflicts, mixture)
            schema = SCHEMA if all(one.has_task for one in converters) else find_schema(_read_spool(spool))
            write_samples(_read_spool(spool), schema, fates, repeats, [ledgers[n] for n in candidates.sources], drafts)
        _check_counts(mixture, ledgers)
        if mixture.trainer == EASYR1:
            rewrite([path for path in (drafts.train, drafts.held_out) if path.exists()])
        manifest = {
            FORMAT_KEY: FORMAT,
            "orarl_version": version("orarl"),
            **{key: value for key, value in vars(mixture).items() if key not in ("sources", "benchmarks")},
            "files": _describe_files(drafts, ledgers),
            "sources": [ledger.describe() for ledger in ledgers],
            "benchmarks": benchmarks,
        }
        drafts.manifest.write_text(json.dumps(manifest, indent=2, default=str) + "\n")
    return manifest


def _convert(ledgers: Sequence[Ledger], forbidden: Prompts, spool: Path, selects: bool, enough: Any) -> Candidates:
    """Write the usable samples to the spool, where they wait for the selection, and return their digests."""
    candidates = Candidates()
    with pa.ipc.new_stream(str(spool), BATCH_SCHEMA, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        for number, ledger in enumerate(ledgers):
            first_index = sum(other.records for other in ledgers)
            for batch in convert_source(ledger.converter, forbidden, selects, first_index, enough or MOST_RECORDS):
                writer.write(batch.samples)
                candidates.add(number, batch.digests)
                ledger.records += len(batch.samples) + len(batch.left_out)
                ledger.unread |= batch.unread
                for entry in batch.left_out:
                    ledger.leave_out(*entry)
                if enough and ledger.records - ledger.left_out.counts.total() >= enough:
                    break
            _require_usable_row(ledger)
    return candidates


def _require_usable_row(ledger: Ledger) -> None:
    if ledger.records == ledger.left_out.counts.total():
        examples = "".join(f" {examples[0].rstrip('.')}." for examples in ledger.left_out.examples.values())
        raise OraRLError(f"None of the {ledger.records} rows of {ledger.file} is usable.{examples}")


def _read_spool(spool: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(spool)) as file:
        yield from pa.ipc.open_stream(file)


def _check_counts(mixture: Mixture, ledgers: Sequence[Ledger]) -> None:
    if not any(ledger.train for ledger in ledgers):
        _require_usable_row(ledgers[0])
        raise OraRLError(f"With {mixture.held_out} rows held out, and those tied to them, none is left to train on.")
    shortfalls = []
    for source, ledger in zip(mixture.sources, ledgers, strict=True):
        if (count := ledger.train.total()) < (source.quota or 0):
            others = {"held_out": ledger.held_out.total(), **ledger.left_out.counts}
            causes = f"{ledger.records} rows" + "".join(f", {rows} {kind}" for kind, rows in others.items() if rows)
            shortfalls.append(f"{ledger.file} fills {count} of its quota of {source.quota} ({causes}).")
    if (count := sum(ledger.held_out.total() for ledger in ledgers)) < mixture.held_out:
        shortfalls.append(f"Only {count} of {mixture.held_out} rows can be held out.")
    if shortfalls and not mixture.allow_shortfall:
        raise NeedsSetting(" ".join([*shortfalls, "Ask for fewer, or add --allow-shortfall."]))


def _describe_files(drafts: Outputs, ledgers: Sequence[Ledger]) -> dict[str, Any]:
    rows = {
        "train": sum(ledger.train.total() for ledger in ledgers),
        "held_out": sum(ledger.held_out.total() for ledger in ledgers),
        "left_out": sum(ledger.left_out.counts.total() for ledger in ledgers),
    }
    files = {part: path for part, path in drafts._asdict().items() if path.exists()}
    return {part: {"name": path.name, "rows": rows[part], "sha256": file_digest(path)} for part, path in files.items()}
