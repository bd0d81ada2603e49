"""Names the files that one run writes. They are built in a folder beside the output, and then moved into place."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from orarl.data.schema import FORMAT_KEY, read_metadata
from orarl.errors import OraRLError

SPOOL = ".spool"  # the suffix of the file in which the samples wait for the selection
_DRAFTS = ".orarl-"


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
