# Runs paper.yaml on temporal grounding, on one node of 8 GPUs. These commands start from the files of Charades-STA:
#
#   orarl data prepare charades_sta_train.txt --media-root Charades_v1 --held-out 512 \
#       --out ~/data/temporal/train.parquet
#   orarl data check ~/data/temporal/train.parquet --val ~/data/temporal/train.held_out.parquet \
#       --tokenizer Qwen/Qwen3.5-4B --max-response-length 64 --chat-template-kwargs '{"enable_thinking": false}'
#   python -m verl.trainer.main_ppo --config-name temporal_grounding [KEY=VALUE ...]
defaults:
  - paper
  - _self_

data:
  train_files: ${oc.env:HOME}/data/temporal/train.parquet
  val_files: ${oc.env:HOME}/data/temporal/train.held_out.parquet
  filter_overlong_prompts: false  # it would decode every video before the first step
  max_prompt_length: 10240  # a prepared video takes at most 8,192 tokens, and under 1,000 more for its timestamps
  max_response_length: 64

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: 20608  # two rows of the full length

trainer:
  experiment_name: temporal_grounding_orarl
