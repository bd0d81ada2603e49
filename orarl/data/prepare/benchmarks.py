"""The benchmarks' prompts, which must not be trained on."""

from orarl.data.overlap import Prompts
from orarl.data.prepare.reading import LeftOut, SourceReader
from orarl.data.text import Progress
from orarl.errors import OraRLError


def add_benchmark(prompts: Prompts, reader: SourceReader, progress: Progress) -> int:
    """Returns its rows. One that cannot be read stops the command, because an overlap with it would go unseen."""
    count = 0
    for row in reader.rows(progress):
        where = f"{reader.source.input}, {row.place}"
        try:
            _, question = reader.read(row)
        except ValueError as error:
            if isinstance(error, LeftOut) and error.kind == "other_split":
                continue
            raise OraRLError(f"The benchmark {where}: {str(error).rstrip('.')}.") from None
        prompts.add(question.text, [*question.images, *question.videos], where)
        count += 1
    if not count:
        raise OraRLError(f"The benchmark {reader.source.input} has no row.")
    return count
