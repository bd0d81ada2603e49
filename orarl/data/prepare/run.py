"""Runs the stages: convert every record into a spool file, select among their digests, and write the chosen ones."""

import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa

from orarl.data.easyr1_layout import EASYR1, rewrite
from orarl.data.media import file_digest
from orarl.data.overlap import Prompts
from orarl.data.prepare.batch_conversion import BATCH_SCHEMA, convert_source
from orarl.data.prepare.benchmarks import add_benchmark, require_media
from orarl.data.prepare.conversion import Converter
from orarl.data.prepare.ledger import Ledger, write_samples
from orarl.data.prepare.merging import Merged
from orarl.data.prepare.outputs import SPOOL, Outputs
from orarl.data.prepare.selection import Candidates, select
from orarl.data.schema import FORMAT, FORMAT_KEY, FORMAT_WITH_CLIPS
from orarl.data.sources import Mixture
from orarl.errors import NeedsSetting, OraRLError


def prepare(mixture: Mixture, outputs: Outputs) -> dict[str, Any]:
    """Write the outputs, and return their manifest."""
    outputs.check(source.input for source in (*mixture.sources, *mixture.benchmarks))
    converters = [Converter(source, mixture.trainer) for source in mixture.sources]
    forbidden = Prompts()
    benchmarks = [add_benchmark(forbidden, source, mixture.sources) for source in mixture.benchmarks]

    with outputs.drafts() as drafts:
        with drafts.left_out.open("w", encoding="utf-8") as listing:
            ledgers = [Ledger(converter, listing) for converter in converters]
            spool = drafts.train.with_suffix(SPOOL)
            candidates = _convert(ledgers, forbidden, spool, bool(mixture.held_out or mixture.max_per_media))
            if candidates.all_have_media():
                require_media(benchmarks)
            quotas = [source.quota for source in mixture.sources]
            selection = select(candidates, quotas, mixture.held_out, mixture.max_per_media, mixture.seed)
            merged = Merged(_read_spool(spool), selection, candidates.sources)
            write_samples(_read_spool(spool), selection, merged, [ledgers[n] for n in candidates.sources], drafts)
        _check_counts(mixture, ledgers)
        if mixture.trainer == EASYR1:
            rewrite([path for path in (drafts.train, drafts.held_out) if path.exists()])
        manifest = {
            FORMAT_KEY: FORMAT_WITH_CLIPS if any(ledger.has_clips for ledger in ledgers) else FORMAT,
            "orarl_version": version("orarl"),
            **{key: value for key, value in vars(mixture).items() if key not in ("sources", "benchmarks")},
            "files": _describe_files(drafts, ledgers),
            "sources": [ledger.describe() for ledger in ledgers],
            "benchmarks": benchmarks,
        }
        drafts.manifest.write_text(json.dumps(manifest, indent=2, default=str) + "\n")
    return manifest


def _convert(ledgers: Sequence[Ledger], forbidden: Prompts, spool: Path, finds_copies: bool) -> Candidates:
    """Write the usable samples to the spool, where they wait for the selection, and return their digests."""
    candidates = Candidates()
    with pa.ipc.new_stream(str(spool), BATCH_SCHEMA, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        for number, ledger in enumerate(ledgers):
            first_index = sum(other.records for other in ledgers)
            for batch in convert_source(ledger.converter, forbidden, finds_copies, first_index):
                writer.write(batch.samples)
                candidates.add(number, batch.digests)
                ledger.records += len(batch.samples) + len(batch.left_out)
                ledger.unread |= batch.unread
                ledger.has_clips |= batch.samples["clips"].null_count < len(batch.samples)
                for entry in batch.left_out:
                    ledger.leave_out(*entry)
            if ledger.records == ledger.left_out.counts.total():
                examples = "".join(f" {examples[0].rstrip('.')}." for examples in ledger.left_out.examples.values())
                raise OraRLError(f"None of the {ledger.records} rows of {ledger.file} is usable.{examples}")
    return candidates


def _read_spool(spool: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(spool)) as file:
        yield from pa.ipc.open_stream(file)


def _check_counts(mixture: Mixture, ledgers: Sequence[Ledger]) -> None:
    if not any(ledger.train for ledger in ledgers):
        raise OraRLError(
            f"With {mixture.held_out} rows held out, and those that share their media, none is left to train on."
        )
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
