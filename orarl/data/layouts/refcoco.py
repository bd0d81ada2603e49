"""Reads RefCOCO, RefCOCO+ and RefCOCOg: a pickle of expressions, beside COCO's `instances.json`."""

import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orarl.data.readers.text_files import open_text
from orarl.data.records import Record
from orarl.data.sources import Source
from orarl.errors import OraRLError
from orarl.tasks.box_units import from_pixels

INSTANCES = "instances.json"
_COCO_FIELDS = ("images", "annotations", "id", "bbox", "file_name", "width", "height")


class _DataOnly(pickle.Unpickler):
    """Refuses every class and function, which are the only way for a pickle to run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and orarl runs no code from a pickle")


def read_refcoco(source: Source) -> Iterator[Record]:
    references = _read_references(source.input)
    images, annotations = _read_instances(source.input.with_name(INSTANCES))
    for number, reference in enumerate(references, 1):
        try:
            image, box = images[reference["image_id"]], annotations[reference["ann_id"]]["bbox"]
            values = {"image": image["file_name"], "split": reference.get("split"), "problem_id": reference["ann_id"]}
            values["answer"] = from_pixels(box, image["width"], image["height"])
            sentences = [sentence.get("sent") or sentence["raw"] for sentence in reference["sentences"]]
        except (LookupError, AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
            yield Record(number, f"reference {number}", None, f"it does not match {INSTANCES}: {error!r}")
            continue
        for place, sentence in enumerate(sentences, 1):
            yield Record(number, f"reference {number}, sentence {place}", values | {"question": sentence})


def _read_references(path: Path) -> list[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            references = _DataOnly(file, encoding="utf-8", errors="replace").load()  # Python 2 wrote them.
    except Exception as error:  # A broken pickle raises many kinds of error.
        raise OraRLError(f"Cannot read {path}: {error}.") from None
    if not (isinstance(references, list) and all(isinstance(reference, dict) for reference in references)):
        raise OraRLError(f"{path} does not hold RefCOCO's list of references.")
    return references


def _read_instances(path: Path) -> list[dict[Any, dict[str, Any]]]:
    """Return images and annotations by id. The polygons, which would fill the memory, are dropped as they are read."""
    with open_text(path) as file:
        content = file.read()
    try:
        coco = json.loads(content, object_hook=lambda item: {key: item[key] for key in _COCO_FIELDS if key in item})
        return [{item["id"]: item for item in coco[part]} for part in ("images", "annotations")]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise OraRLError(f"{path} does not hold COCO's `images` and `annotations`: {error}") from None
