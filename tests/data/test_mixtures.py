"""Selecting rows, and what is written."""

import hashlib
import itertools
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orarl.toolkit.prepare.selection import Candidates, Digests, Fate, select
from orarl.toolkit.prepare.sources import Mixture, Source
from tests.annotated import write_records

MIXTURE = """
seed: 3
held_out: 6
max_per_media: 2
media_root: media
skip_media: true
sources:
  - {input: spans.jsonl, task: temporal, quota: 20}
  - input: sums.jsonl
    task: math
    quota: 10
    fps: "2"
benchmarks:
  - bench.jsonl
"""


@pytest.fixture
def mixture():
    """In a folder of its own, from which its paths count."""
    Path("mix/media/other").mkdir(parents=True)
    for number in range(20):
        Path(f"mix/media/{number}.mp4").write_text(f"video {number:02}")
    Path("mix/media/other/0.mp4").write_text("video 99")  # the name and the size of another
    shutil.copy("mix/media/1.mp4", "mix/media/other/copy.mp4")
    Path("mix/media/other/link.mp4").symlink_to("../2.mp4")
    spans = [{"query": f"q{n}", "answer": [n, 99], "video": f"{n % 20}.mp4"} for n in range(60)]
    write_records(Path("mix/spans.jsonl"), [*spans, spans[5]])
    write_records(Path("mix/sums.jsonl"), [{"question": f"{n} + 1?", "answer": n + 1} for n in range(15)])
    bench = [{"question": "?", "video": f"other/{name}.mp4"} for name in ("0", "copy", "link")]
    write_records(Path("mix/bench.jsonl"), [*bench, {"question": " 3  + 1?"}])
    Path("mix/mix.yaml").write_text(MIXTURE)
    return "mix/mix.yaml"


def videos(rows):
    return Counter(Path(video["video"]).name for row in rows for video in row["videos"])


def outputs():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def test_a_mixture_fills_its_quotas_and_accounts_for_every_row(prepare, check, mixture):
    prepared = prepare(mixture)
    assert Counter(row["data_source"] for row in prepared.rows) == {"temporal_grounding": 20, "math": 10}
    assert Counter(row["data_source"] for row in prepared.held_out) == {"temporal_grounding": 4, "math": 2}
    assert max((videos(prepared.rows) + videos(prepared.held_out)).values()) == 2
    assert not videos(prepared.rows) & videos(prepared.held_out)

    kept = [row["extra_info"]["origin"] for row in (*prepared.rows, *prepared.held_out)]
    listed = [f"{Path(entry['file']).name}, line {entry['line']}" for entry in prepared.left_out]
    assert len({*kept, *listed}) == len(kept + listed) == 61 + 15
    overlapping = [(Path(e["file"]).stem, e["line"]) for e in prepared.left_out if e["kind"] == "benchmark"]
    assert overlapping == [*(("spans", line) for line in (2, 3, 22, 23, 42, 43)), ("sums", 4)]
    assert check(prepared.path, "--val", "out/train.held_out.parquet", "--skip-media")["ok"]

    manifest = prepared.manifest
    assert (manifest["orarl_format"], manifest["seed"], manifest["files"]["left_out"]["rows"]) == (2, 3, len(listed))
    for entry in manifest["files"].values():
        assert entry["sha256"] == hashlib.sha256(outputs()[entry["name"]]).hexdigest()
    assert manifest["sources"][1]["sha256"] == hashlib.sha256(Path("mix/sums.jsonl").read_bytes()).hexdigest()


def test_the_same_seed_gives_the_same_bytes_and_a_flag_counts_over_the_file(prepare, mixture):
    first, files = prepare(mixture).rows, outputs()
    assert prepare(mixture, "--seed", 4).rows != first
    prepare(mixture, "--held-out", 0)
    assert "train.held_out.parquet" not in outputs()
    prepare(mixture)
    assert outputs() == files


def test_other_processes_give_the_same_rows_and_errors(prepare, refused, mixture, monkeypatch):
    alone = prepare(mixture)
    expected = alone.rows, alone.held_out, alone.left_out
    monkeypatch.setattr("orarl.toolkit.prepare.batch_conversion.MOST_RECORDS", 4)
    together = prepare(mixture)
    assert (together.rows, together.held_out, together.left_out) == expected
    Path("mix/media/19.mp4").unlink()
    assert "spans.jsonl, line 20: there is no file" in refused(mixture)


@pytest.mark.parametrize("size", [1, 100_000])
def test_copies_of_a_file_are_held_out_together(prepare, check, size):
    for number in range(12):
        Path(f"{number}.mp4").write_text(f"video {number // 2}" * size)
    rows = [{"query": f"q{number}", "answer": [1, 2], "video": f"{number}.mp4"} for number in range(12)]
    prepared = prepare(write_records(Path("a.jsonl"), rows), "--task", "temporal", "--held-out", 6, "--skip-media")
    assert (len(prepared.rows), len(prepared.held_out)) == (6, 6)
    assert check(prepared.path, "--val", "out/train.held_out.parquet", "--skip-media")["ok"]


def test_a_benchmark_takes_the_named_columns_and_one_that_cannot_overlap_is_refused(prepare, refused):
    Path("test").mkdir()
    Path("train.csv").write_text("clip,caption,answer\na.mp4,one,1-2\nb.mp4,two,1-2")
    Path("test/same.csv").write_text("clip,question\na.mp4,other")
    Path("other.csv").write_text("movie,question\na.mp4,other")
    flags = "train.csv", "--task=temporal", "--missing-media=keep", "--field=video=clip", "--field=question=caption"
    assert "Give them one --media-root" in refused(*flags, "--benchmark", "test/same.csv")
    prepared = prepare(*flags, "--benchmark", "test/same.csv", "--media-root", "clips")
    assert prepared.reasons["line 2"].startswith("benchmark")
    assert "Compared with test/same.csv: 1 rows, 1 of them with media" in prepared.printed
    assert "other.csv names no image or video" in refused(*flags, "--benchmark", "other.csv")


def test_a_shortfall_fails_unless_allowed_and_leaves_the_earlier_output(prepare, refused, mixture):
    prepare(mixture)
    before = outputs()
    message = refused(mixture, "--max-per-media", 1)
    assert "spans.jsonl fills 14 of its quota of 20 (61 rows, 4 held_out" in message
    assert "--allow-shortfall" in message
    assert outputs() == before
    assert "short of its quota of 20" in prepare(mixture, "--max-per-media", 1, "--allow-shortfall").printed


def test_an_interruption_leaves_the_earlier_output(prepare, mixture, monkeypatch):
    from orarl.cli.main import main

    def interrupt(*_):
        raise KeyboardInterrupt

    prepare(mixture)
    before = outputs()
    monkeypatch.setattr("orarl.toolkit.prepare.run.file_digest", interrupt)  # after the drafts are written
    assert main(["data", "prepare", "mix/sums.jsonl", "--task", "math", "--out", "out/train.parquet"]) == 130
    assert outputs() == before


def test_neither_an_input_nor_a_stranger_s_file_is_replaced(prepare, refused, mixture):
    prepare(mixture)
    Path("link.parquet").symlink_to("out/train.held_out.parquet")
    assert "would replace the input link.parquet" in refused("link.parquet")
    Path("theirs.manifest.json").write_text("{}")
    assert "orarl did not write it" in refused(mixture, out="theirs.parquet")
    assert "kept for the held-out rows" in refused(mixture, out="out/train.held_out.parquet")
    assert "must end in .parquet" in refused(mixture, out="folder")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("held_out", "heldout", "there is no key heldout here. Did you mean held_out?"),
        ("quota: 10", "quota: 1e1", "source 2: quota must be a whole number"),
        ("quota: 10", "late_spans: cut", "late_spans cannot be 'cut'"),
        ('fps: "2"', "fps: .nan", "source 2: fps must be a number above 0, not nan"),
        ("quota: 10", "field: [caption]", "source 2: field must map our names to the file's"),
        ("seed: 3", "seed: true", "seed must be a whole number from 0 up"),
        ("seed: 3", "sources: []", "line 7: the key sources is there twice"),
        ("seed: 3", "seed: [3", "mix.yaml, line 3:"),
        ("seed: 3", "seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("sums.jsonl", "sum.jsonl", "mix/sum.jsonl does not exist"),
        ("task: math", "task: maths", "Did you mean math?"),
        ("media_root: media", "", "The benchmark mix/bench.jsonl, line 1: there is no file"),
        ("held_out: 6", "held_out: 600", "none is left to train on"),
    ],
)
def test_a_fault_in_a_mixture_is_named(refused, mixture, old, new, message):
    Path(mixture).write_text(MIXTURE.replace(old, new))
    assert message in refused(mixture)


@given(
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 30), st.frozensets(st.sampled_from("abcdefghijkl"), max_size=2))
    ),
    st.none() | st.integers(1, 3),
    st.none() | st.integers(1, 6),
    st.integers(0, 5),
)
def test_a_selection_keeps_its_bounds_and_shares_no_media(rows, cap, quota, held_out):
    candidates = Candidates()
    for source, question, files in rows:
        identity = hashlib.md5(f"{question}{sorted(files)}".encode()).digest()
        candidates.add(source, [Digests(identity, bytes(8), b"".join(name.encode() * 8 for name in sorted(files)))])
    prompts = [row[1:] for row in rows]
    mixture = Mixture((Source(Path(), quota=quota), Source(Path())), held_out=held_out, max_per_media=cap)
    fates = select(candidates, np.array(list(map(prompts.index, prompts)), int), (), mixture)
    train, held = (list(itertools.compress(rows, fates == fate)) for fate in (Fate.TRAIN, Fate.HELD_OUT))
    uses = [Counter(name for *_, files in part for name in files) for part in (train, held)]
    assert not uses[0] & uses[1]
    assert max((uses[0] + uses[1]).values(), default=0) <= (cap or len(rows))
    assert len({row[1:] for row in train + held}) == len(train + held)
    assert len(held) <= held_out
    assert sum(source == 0 for source, *_ in train) <= (quota or len(rows))
    assert (fates != Fate.DUPLICATE).sum() == len({row[1:] for row in rows})
    if not (cap or quota or held_out):
        assert set(fates) <= {Fate.TRAIN, Fate.DUPLICATE}
