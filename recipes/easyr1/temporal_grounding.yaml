# Trains on temporal grounding with the paper's settings under EasyR1, on one node of 8 GPUs.
#
#   orarl data prepare charades_sta_train.txt --media-root Charades_v1 --held-out 512 \
#       --trainer easyr1 --out ~/data/temporal_easyr1/train.parquet
#   orarl recipes easyr1/temporal_grounding --out .
#   python -m orarl.easyr1 config=temporal_grounding.yaml [KEY=VALUE ...]
data:
  train_files: ${oc.env:HOME}/data/temporal_easyr1/train.parquet
  val_files: ${oc.env:HOME}/data/temporal_easyr1/train.held_out.parquet
  video_fps: 2.0
  min_pixels: 4096
  max_pixels: 100352  # the limit for a frame, at which two frames take 128 tokens
  max_prompt_length: 10240  # This fits 80 seconds. EasyR1 has no limit on frames, and filters out longer prompts.
  max_response_length: 64
  rollout_batch_size: 64
  val_batch_size: 64

algorithm:
  adv_estimator: orarl
  disable_kl: true

worker:
  actor:
    global_batch_size: ${data.rollout_batch_size}
    micro_batch_size_per_device_for_update: 1
    clip_ratio_high: 0.2
    model:
      model_path: Qwen/Qwen2.5-VL-3B-Instruct
      freeze_vision_tower: true
    optim:
      lr: 2.0e-6
      weight_decay: 0.0
  rollout:
    n: 8
    top_p: 0.85
    max_num_batched_tokens: 10304
    val_override_config: {n: 1, temperature: 0.0}
  reward:
    reward_function: orarl

trainer:
  experiment_name: temporal_grounding_orarl
  logger: [console, file]
  total_epochs: 1
  val_freq: 20
  save_freq: 20
