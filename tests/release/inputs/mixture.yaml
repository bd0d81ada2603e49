# One source for each text format and public layout. Prepared rows hold absolute paths, so the media lie in a
# folder that is the same everywhere, and need not exist.
media_root: /datasets/clips
missing_media: keep
held_out: 4
max_per_media: 2
seed: 3
sources:
  - records.jsonl
  - {input: array.json, task: math, name: sums}
  - {input: wrapped.json, task: spatial_grounding, boxes: pixels, image_pixels: 65536}
  - {input: titled.csv, task: temporal_grounding, field: {question: caption}, late_spans: trim, fps: 1}
  - {input: quoted.csv, task: video_qa, option_numbers: from-1}
  - {input: utf16.tsv, task: math}
  - {input: charades.txt, quota: 2}
  - activitynet.json
  - qvhighlights.jsonl
  - nextqa.csv
  - vsibench.jsonl
  - gsm8k.jsonl
  - verl.parquet
  - {input: refcoco/refs.p, split: train}
benchmarks:
  - benchmark.jsonl
