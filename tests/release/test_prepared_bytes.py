"""`orarl data prepare` writes the files that the release wrote."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.release.preparing import COMMANDS, INPUTS, PREPARED, prepare, prepare_large_input

WRITER = pyarrow.parquet.read_metadata(PREPARED / "verl.parquet").created_by
with_the_same_pyarrow = pytest.mark.skipif(
    not WRITER.endswith(f" {pyarrow.__version__}"),
    reason=f"a Parquet file names its writer, and the stored ones name {WRITER}",
)


@pytest.fixture(scope="module", params=COMMANDS)
def written(request, tmp_path_factory):
    """Return the path of today's training file. The release's file has the same name."""
    out = tmp_path_factory.mktemp("prepared") / f"{request.param}.parquet"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(INPUTS)
        prepare(COMMANDS[request.param], out)
    return out


def parquet_names(written):
    names = sorted(path.name for path in PREPARED.glob(f"{written.stem}.*parquet"))
    assert written.name in names
    assert sorted(path.name for path in written.parent.glob("*.parquet")) == names
    return names


def test_the_rows_and_the_schema_are_the_same(written):
    for name in parquet_names(written):
        now, before = (pyarrow.parquet.read_table(folder / name) for folder in (written.parent, PREPARED))
        assert now.to_pylist() == before.to_pylist()
        assert now.schema.equals(before.schema, check_metadata=True)


@with_the_same_pyarrow
def test_the_bytes_are_the_same(written):
    for name in parquet_names(written):
        assert (written.parent / name).read_bytes() == (PREPARED / name).read_bytes(), name


@with_the_same_pyarrow
def test_the_bytes_of_a_file_with_several_row_groups_are_the_same(tmp_path):
    assert prepare_large_input(tmp_path) == json.loads((PREPARED / "large.json").read_text())
    assert pyarrow.parquet.read_metadata(tmp_path / "large.parquet").num_row_groups == 4


def test_the_same_rows_are_left_out(written):
    """The wording of a reason may change."""

    def read(folder):
        lines = (folder / f"{written.stem}.left_out.jsonl").read_text().splitlines()
        return [entry | {"reason": bool(entry["reason"])} for entry in map(json.loads, lines)]

    assert read(written.parent) == read(PREPARED)


def test_the_manifest_says_the_same(written):
    """Only the version, the wording of examples and the outputs' checksums, which other tests cover, may change."""

    def without_wording(fields):
        for added in ("decimal_mark", "clip_times", "ignore", "unused_columns"):
            fields.pop(added, None)
        if "examples" in fields:
            fields["examples"] = len(fields["examples"])
        return fields

    def read(folder):
        manifest = json.loads((folder / f"{written.stem}.manifest.json").read_text(), object_hook=without_wording)
        del manifest["orarl_version"]
        for file in manifest["files"].values():
            del file["sha256"]
        return manifest

    assert read(written.parent) == read(PREPARED)
