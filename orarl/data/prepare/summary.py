"""Puts a manifest into words."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from orarl.data.prepare.outputs import Outputs


def count_tasks(manifest: Mapping[str, Any]) -> list[list[Any]]:
    """Return each task's name, its count of training samples and its count of held-out samples."""
    train: Counter[str] = sum((Counter(source["train"]) for source in manifest["sources"]), Counter())
    held_out: Counter[str] = sum((Counter(source["held_out"]) for source in manifest["sources"]), Counter())
    return [[task, train[task], held_out[task]] for task in train | held_out]


def describe_manifest(manifest: Mapping[str, Any], outputs: Outputs) -> Iterator[str]:
    for source in manifest["sources"]:
        count = sum(source["train"].values())
        yield f"\n{source['input']} ({source['layout']}): {count} of {source['rows']} rows will train."
        if count < (source["quota"] or 0):
            yield f"  That is short of its quota of {source['quota']}."
        for part, verb in (("left_out", "left out"), ("notes", "kept")):
            for kind, found in source[part].items():
                yield f"  {found['rows']} {verb}, {kind.replace('_', ' ')}. For example, {found['examples'][0]}."
    yield ""
    for source in manifest["benchmarks"]:
        yield f"Compared with {source['input']}: {source['rows']} rows, {source['rows_with_media']} of them with media."
    for part, file in manifest["files"].items():
        yield f"Wrote {getattr(outputs, part)} ({file['rows']} rows)."
    yield f"Wrote {outputs.manifest}."
