"""The layouts by name, and which of them a source has."""

import itertools

from orarl.data.layouts import activitynet, charades, got10k, refcoco, tables
from orarl.data.layouts.layout import Layout, read_table
from orarl.data.records import field_name
from orarl.data.sources import Source
from orarl.errors import OraRLError, suggest

RECORDS = "records"
LAYOUTS: dict[str, Layout] = {
    RECORDS: Layout(),
    "activitynet": activitynet.LAYOUT,
    "charades": charades.LAYOUT,
    "got10k": got10k.LAYOUT,
    "gsm8k": tables.GSM8K,
    "nextqa": tables.NEXT_QA,
    "qvhighlights": tables.QVHIGHLIGHTS,
    "refcoco": refcoco.LAYOUT,
    "verl": tables.VERL,
    "vsibench": tables.VSI_BENCH,
}
_BY_SUFFIX = {".txt": "charades", ".p": "refcoco", ".pkl": "refcoco", ".pickle": "refcoco"}
_ROWS_READ = 10


def detect_layout(source: Source) -> str:
    if source.layout is not None:
        if source.layout not in LAYOUTS:
            raise OraRLError(f"No layout is named {source.layout!r}. {suggest(str(source.layout), LAYOUTS)}")
        return source.layout
    if source.input.is_dir():
        return "got10k"
    if name := _BY_SUFFIX.get(source.input.suffix.lower()):
        return name
    rows = (row.value for row in read_table(source, None) if isinstance(row.value, dict))
    for row in itertools.islice(rows, _ROWS_READ):
        if activitynet.is_activitynet(row):
            return "activitynet"
        values = {field_name(name): value for name, value in row.items()}
        for name, layout in LAYOUTS.items():
            if layout.marks and layout.marks <= values.keys():
                return name
        if "question" in values and "####" in str(values.get("answer")):
            return "gsm8k"
    return RECORDS
