"""Inputs other than a plain file: compressed ones, folders of `datasets`, and names on the Hub."""

import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.annotated import write_records
from tests.data.test_records import SPANS, records, write
from tests.data.test_stated_fields import LABEL, MATH, oracles

CONTENTS = {"csv": b"question,answer\n2 + 2?,4\n", "jsonl": b'{"question": "2 + 2?", "answer": 4}\n'}


def compress(content, suffix):
    codec = {"gz": "gzip", "zst": "zstd"}.get(suffix, suffix)
    if suffix == "xz":
        return lzma.compress(content)
    with pa.output_stream(buffer := pa.BufferOutputStream(), codec) as stream:
        stream.write(content)
    return buffer.getvalue().to_pybytes()


@pytest.mark.parametrize("suffix", ["gz", "bz2", "zst", "lz4", "xz"])
@pytest.mark.parametrize("kind", CONTENTS)
def test_a_compressed_file_gives_the_same_and_a_cut_one_is_refused(prepare, refused, kind, suffix):
    packed = compress(CONTENTS[kind], suffix)
    assert prepare(write(f"a.{kind}.{suffix}", packed), *MATH).truths == ["\\boxed{4}"]
    assert f"Cannot read a.{kind}.{suffix}" in refused(write(f"a.{kind}.{suffix}", packed[:-6]), *MATH)


def test_a_saved_folder_gives_its_training_split_and_the_names_of_its_classes(prepare):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["sad", "glad"]))
    parts = {"train": {"text": ["Yay", "Alas"], "label": [1, 0]}, "test": {"text": ["Hooray"], "label": [1]}}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict(part, features) for name, part in parts.items()})
    saved.save_to_disk("moods")
    for folder in ("moods", "moods/train"):
        assert oracles(prepare(folder, *LABEL)) == ["glad", "sad"]
    assert oracles(prepare("moods", *LABEL, "--split", "test")) == ["glad"]


def test_a_repository_of_the_hub_is_read_by_subset_and_split(prepare, monkeypatch):
    """`datasets` loads a local folder with a card as it loads a name on the Hub."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())
    Path("team/sums").mkdir(parents=True)
    card = "---\nconfigs:\n"
    for subset, first in (("easy", 1), ("hard", 70)):
        card += f"- config_name: {subset}\n  data_files:\n"
        for number, split in enumerate(("train", "test"), first):
            card += f"  - {{split: {split}, path: {subset}-{split}.jsonl}}\n"
            write_records(Path(f"team/sums/{subset}-{split}.jsonl"), [{"question": f"{number} + 0?", "answer": number}])
    write("team/sums/README.md", card + "---\n")
    assert prepare("team/sums", *MATH, "--subset", "hard").truths == ["\\boxed{70}"]
    assert prepare("team/sums", *MATH, "--subset", "easy", "--split", "test").truths == ["\\boxed{2}"]


def test_newly_prepared_files_have_one_schema(prepare):
    whole = {"question": "a jump", "video": "a.mp4", "answer": [2, 6]}
    inputs = [(whole, SPANS), (whole | {"video_end": 9}, SPANS), ({"text": "a", "label": "b"}, LABEL)]
    schemas = [pyarrow.parquet.read_schema(prepare(records(record), *flags).path) for record, flags in inputs]
    assert schemas[0] == schemas[1] == schemas[2]
