"""A whole run: convert every row into a spool, select among their digests, and write the chosen ones out."""

import json
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

from orarl.data.easyr1_layout import EASYR1, rewrite
from orarl.data.media import file_digest
from orarl.data.overlap import Prompts
from orarl.data.prepare.batches import Batch, convert_source
from orarl.data.prepare.benchmarks import OWN_SETTINGS, add_benchmark, open_benchmark
from orarl.data.prepare.conversion import Converter
from orarl.data.prepare.ledger import Ledger
from orarl.data.prepare.outputs import Outputs
from orarl.data.prepare.reading import SourceReader
from orarl.data.prepare.selection import Candidates, select
from orarl.data.prepare.spool import Spool
from orarl.data.prepare.writing import write_rows
from orarl.data.readers.text_files import show_progress
from orarl.data.schema import FORMAT, FORMAT_KEY
from orarl.data.sources import Mixture, NeedsSetting
from orarl.errors import OraRLError


def prepare(mixture: Mixture, outputs: Outputs) -> dict[str, Any]:
    """Returns the manifest."""
    outputs.check(source.input for source in (*mixture.sources, *mixture.benchmarks))
    converters = [Converter(source, mixture.trainer) for source in mixture.sources]
    benchmarks, described = Prompts(), []
    fields = {ours: theirs for source in mixture.sources for ours, theirs in source.field.items()}
    for source in mixture.benchmarks:
        reader = open_benchmark(source, fields)
        described.append(_describe(reader) | add_benchmark(benchmarks, reader, mixture.sources))
    finds_copies = bool(mixture.held_out or mixture.max_per_media)

    with outputs.drafts() as drafts:
        with drafts.left_out.open("w", encoding="utf-8") as listing:
            ledgers = [Ledger(source, listing) for source in mixture.sources]
            spool, candidates = Spool(drafts.train.with_suffix(".spool")), Candidates()
            for number, (converter, ledger) in enumerate(zip(converters, ledgers, strict=True)):
                with show_progress(converter.reader.source.input) as progress:
                    first_index = sum(other.rows for other in ledgers)
                    batches = convert_source(converter, benchmarks, finds_copies, first_index, progress)
                    _take(batches, number, ledger, spool, candidates)
            _check_comparable(described, candidates.has_text_rows())
            quotas = [source.quota for source in mixture.sources]
            selection = select(candidates, quotas, mixture.held_out, mixture.max_per_media, mixture.seed)
            write_rows(spool, selection, [ledgers[number] for number in candidates.sources], drafts)
        _check_counts(mixture, ledgers)
        if mixture.trainer == EASYR1:
            rewrite([path for path in (drafts.train, drafts.held_out) if path.exists()])

        rows = {
            "train": sum(ledger.train.total() for ledger in ledgers),
            "held_out": sum(ledger.held_out.total() for ledger in ledgers),
            "left_out": sum(ledger.left_out.counts.total() for ledger in ledgers),
        }
        files = {part: path for part, path in drafts._asdict().items() if path.exists()}
        manifest = {
            FORMAT_KEY: FORMAT,
            "orarl_version": version("orarl"),
            **{key: value for key, value in vars(mixture).items() if key not in ("sources", "benchmarks")},
            "files": {
                part: {"name": path.name, "rows": rows[part], "sha256": file_digest(path)}
                for part, path in files.items()
            },
            "sources": [_describe(c.reader) | ledger.describe() for c, ledger in zip(converters, ledgers, strict=True)],
            "benchmarks": described,
        }
        drafts.manifest.write_text(json.dumps(manifest, indent=2, default=str) + "\n")
    return manifest


def _take(batches: Iterable[Batch], number: int, ledger: Ledger, spool: Spool, candidates: Candidates) -> None:
    """Of the source with this number."""
    for batch in batches:
        ledger.rows += len(batch.rows) + len(batch.left_out)
        spool.add(batch.rows)
        candidates.add(number, batch.digests)
        for entry in batch.left_out:
            ledger.leave_out(*entry)
    if ledger.rows == ledger.left_out.counts.total():
        examples = [f"\n- {examples[0]}" for examples in ledger.left_out.examples.values()]
        raise OraRLError(f"None of the {ledger.rows} rows of {ledger.file} is usable.{''.join(examples)}")


def _check_comparable(benchmarks: Sequence[dict[str, Any]], has_text_rows: bool) -> None:
    for benchmark in benchmarks:
        if not benchmark["rows_with_media"] and not has_text_rows:
            raise OraRLError(
                f"The benchmark {benchmark['input']} names no image or video, while every training row does, so no "
                f"overlap could be found. {OWN_SETTINGS}"
            )


def _check_counts(mixture: Mixture, ledgers: Sequence[Ledger]) -> None:
    shortfalls = []
    for source, ledger in zip(mixture.sources, ledgers, strict=True):
        if (count := ledger.train.total()) < (source.quota or 0):
            others = {"held_out": ledger.held_out.total(), **ledger.left_out.counts}
            causes = "".join(f", {rows} {kind}" for kind, rows in others.items() if rows)
            shortfalls.append(
                f"{ledger.file} fills {count} of its quota of {source.quota} ({ledger.rows} rows{causes})."
            )
    if (count := sum(ledger.held_out.total() for ledger in ledgers)) < mixture.held_out:
        shortfalls.append(f"Only {count} of {mixture.held_out} rows can be held out.")
    if not any(ledger.train for ledger in ledgers):
        raise OraRLError(
            f"With {mixture.held_out} rows held out, and those that share their media, none is left to train on."
        )
    if shortfalls and not mixture.allow_shortfall:
        raise NeedsSetting(" ".join([*shortfalls, "Ask for fewer, or add --allow-shortfall."]))


def _describe(reader: SourceReader) -> dict[str, Any]:
    source = reader.source
    checksum = file_digest(source.input) if source.input.is_file() else None
    return vars(source) | {"layout": reader.layout_name, "sha256": checksum}
