# For `orarl data prepare`. The total of 100,032 rows, the 512 held out and the cap of 2 are the paper's. The sources
# and their shares are our choice, and this file has never run on the real data. Paths start at its own folder.
held_out: 512
max_per_media: 2
late_spans: trim

sources:
  - {input: charades/charades_sta_train.txt, layout: charades, media_root: charades/videos, quota: 8000}
  - {input: activitynet/train.json, layout: activitynet, media_root: activitynet/videos, quota: 16032}
  - {input: refcoco/refs(unc).p, layout: refcoco, split: train, media_root: coco/train2014, quota: 20000}
  - {input: got10k/train, layout: got10k, quota: 8000}
  - {input: nextqa/train.csv, layout: nextqa, media_root: nextqa/videos, quota: 7000}
  # Records of your own, with boxes and points in thousandths of the image.
  - {input: stvg/train.jsonl, task: spatial_temporal_grounding, boxes: thousandths, quota: 12000}
  - {input: segmentation/train.jsonl, task: segmentation, boxes: thousandths, quota: 17000}
  - {input: spatial/train.jsonl, task: spatial_intelligence, quota: 12000}

benchmarks:
  - {input: charades/charades_sta_test.txt, media_root: charades/videos}
  - {input: refcoco/refs(unc).p, split: val, media_root: coco/train2014}
  - {input: vsibench/test.jsonl}
