# A mixture for `orarl data prepare`, whose paths start at this file's folder. The paper also has 100,032 samples, holds
# out 512 and allows 2 prompts for each media file. The sources and their shares are our choice. Read
# docs/status.md#status before you rely on it.
held_out: 512
max_per_media: 2
late_spans: trim

sources:
  - {input: charades/charades_sta_train.txt, layout: charades, media_root: charades/videos, quota: 8000}
  - {input: activitynet/train.json, layout: activitynet, media_root: activitynet/videos, quota: 16032}
  - {input: refcoco/refs(unc).p, layout: refcoco, split: train, media_root: coco/train2014, quota: 20000}
  - {input: got10k/train, layout: got10k, quota: 8000}
  - {input: nextqa/train.csv, layout: nextqa, media_root: nextqa/videos, quota: 7000}
  # These are files of your own, with boxes and points in thousandths of the image.
  - {input: stvg/train.jsonl, task: spatial_temporal_grounding, boxes: thousandths, quota: 12000}
  - {input: segmentation/train.jsonl, task: segmentation, boxes: thousandths, quota: 17000}
  - {input: spatial/train.jsonl, task: spatial_intelligence, quota: 12000}

benchmarks:
  - {input: charades/charades_sta_test.txt, media_root: charades/videos}
  - {input: refcoco/refs(unc).p, split: val, media_root: coco/train2014}
  - {input: vsibench/test.jsonl}
