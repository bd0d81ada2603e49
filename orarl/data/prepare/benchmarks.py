"""The benchmarks' prompts, which must not be trained on. Whatever would hide an overlap stops the command."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from orarl.data.overlap import Prompts
from orarl.data.prepare.reading import LeftOut, SourceReader
from orarl.data.readers.text_files import show_progress
from orarl.data.sources import NeedsSetting, Source
from orarl.errors import OraRLError

OWN_SETTINGS = "A benchmark's own settings, such as `field` and `split`, go under `benchmarks` in a mixture file."


def open_benchmark(source: Source, fields: Mapping[str, str]) -> SourceReader:
    """Without any of its own, it takes those of the training files' `fields` that it has columns for."""
    if source.missing_media == "drop":  # a path alone can still overlap
        source = replace(source, missing_media="keep")
    try:
        if fields and not source.field:
            source = replace(source, field=SourceReader(replace(source, field=fields)).fields_in_first_rows())
        return SourceReader(source)
    except NeedsSetting as error:
        raise OraRLError(f"{error} {OWN_SETTINGS}") from None


def add_benchmark(prompts: Prompts, reader: SourceReader, training: Sequence[Source]) -> dict[str, int]:
    """Returns its counts for the manifest."""
    source, counts = reader.source, {"rows": 0, "rows_with_media": 0}
    shares_root = source.media_root is not None or all(
        source.root.samefile(other.root) for other in training if other.media_root is None
    )
    try:
        with show_progress(source.input) as progress:
            for row in reader.rows(progress):
                where = f"{source.input}, {row.place}"
                try:
                    _, question = reader.read(row)
                except ValueError as error:
                    if isinstance(error, LeftOut) and error.kind == "other_split":
                        continue
                    raise OraRLError(f"The benchmark {where}: {str(error).rstrip('.')}.") from None
                media = [*question.images, *question.videos]
                if not shares_root and (missing := [item for item in media if item.is_missing]):
                    raise OraRLError(
                        f"The benchmark {where}: there is no file {missing[0]}, so only its path can be compared, and "
                        "the training files' paths start in another folder. Give them one --media-root."
                    )
                prompts.add(question.text, media, where)
                counts["rows"] += 1
                counts["rows_with_media"] += bool(media)
    except NeedsSetting as error:
        raise OraRLError(f"{error} {OWN_SETTINGS}") from None
    if not counts["rows"]:
        raise OraRLError(f"The benchmark {source.input} has no row.")
    return counts
