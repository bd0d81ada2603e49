"""Reads the benchmarks' prompts, which must not be trained on. Whatever would hide an overlap stops the command."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from orarl.errors import NeedsSetting, OraRLError
from orarl.samples.records import LeftOut
from orarl.samples.stated_fields import StatedFields, has_path
from orarl.toolkit.overlap import Prompts
from orarl.toolkit.prepare.source_reader import SourceReader
from orarl.toolkit.prepare.sources import Source

_OWN_SETTINGS = "A benchmark's own settings, such as `field` and `split`, go under `benchmarks` in a mixture file."


def add_benchmark(prompts: Prompts, source: Source, training: Sequence[Source]) -> dict[str, Any]:
    """Add the benchmark's prompts, and return its entry for the manifest."""
    if source.missing_media == "drop":  # A path alone can still overlap.
        source = replace(source, missing_media="keep")
    shares_root = source.media_root is not None or all(
        source.root.samefile(other.root) for other in training if other.media_root is None
    )
    try:
        reader = SourceReader(source if source.field or source.template else _inherit_fields(source, training))
        return reader.describe() | _add_prompts(prompts, reader, shares_root)
    except NeedsSetting as error:
        raise OraRLError(f"{error} {_OWN_SETTINGS}") from None


def _inherit_fields(source: Source, training: Sequence[Source]) -> Source:
    """Give the benchmark those of the training files' fields and templates for which its first records have columns."""
    fields = {ours: theirs for other in training for ours, theirs in other.field.items()}
    template = next((other.template for other in training if other.template), None)
    first = list(itertools.islice(SourceReader(replace(source, field=fields, template=template)).read_raw(), 100))

    def applies(stated: StatedFields) -> bool:
        return all(any(has_path(one.value, path) for one in first) for path in stated.wanted)

    fields = {ours: theirs for ours, theirs in fields.items() if applies(StatedFields({ours: theirs}, {}))}
    return replace(source, field=fields, template=template if applies(StatedFields(fields, {"": template})) else None)


def require_media(benchmarks: Sequence[dict[str, Any]]) -> None:
    """Raise for a benchmark without media, given that every training sample has some."""
    for benchmark in benchmarks:
        if not benchmark["rows_with_media"]:
            raise OraRLError(
                f"The benchmark {benchmark['input']} names no image or video, while every training row does, so no "
                f"overlap could be found. {_OWN_SETTINGS}"
            )


def _add_prompts(prompts: Prompts, reader: SourceReader, shares_root: bool) -> dict[str, int]:
    path = reader.source.input
    counts = {"rows": 0, "rows_with_media": 0}
    for record in reader.records():
        where = f"{path}, {record.place}"
        try:
            values, question = reader.read(record, is_trained=False)
        except ValueError as error:
            if isinstance(error, LeftOut) and error.kind == "other_split":
                continue
            raise OraRLError(f"The benchmark {where}: {str(error).rstrip('.')}.") from None
        if values.get("split") == "train" and reader.source.split is None and not path.is_file():
            continue  # A whole data set serves as a benchmark by its other splits.
        missing = [item for item in question.media if item.is_missing]
        if missing and not shares_root:
            raise OraRLError(
                f"The benchmark {where}: there is no file {missing[0]}, so only its path can be compared, and "
                "the training files' paths start in another folder. Give them one --media-root."
            )
        prompts.add(question.texts, question.media, where)
        counts["rows"] += 1
        counts["rows_with_media"] += 1 if question.media else 0
    if not counts["rows"]:
        raise OraRLError(f"The benchmark {path} has no row.")
    return counts
