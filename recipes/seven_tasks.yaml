# Runs paper.yaml on all seven image and video tasks, on one node of 8 GPUs. Copy the mixture beside your data, and adapt
# its paths before the second of these commands:
#
#   orarl recipes mixtures/seven_tasks --out .
#   orarl data prepare seven_tasks.yaml --out ~/data/seven/train.parquet
#   orarl data check ~/data/seven/train.parquet --val ~/data/seven/train.held_out.parquet \
#       --tokenizer Qwen/Qwen3.5-4B --max-response-length 1280 --chat-template-kwargs '{"enable_thinking": false}'
#   python -m verl.trainer.main_ppo --config-name seven_tasks [KEY=VALUE ...]
defaults:
  - paper
  - _self_

data:
  train_files: ${oc.env:HOME}/data/seven/train.parquet
  val_files: ${oc.env:HOME}/data/seven/train.held_out.parquet
  filter_overlong_prompts: false  # it would decode every video before the first step
  max_prompt_length: 10240  # a prepared video takes at most 8,192 tokens, and under 1,000 more for its timestamps
  max_response_length: 1280  # a track of 32 boxes takes about 830, at one token for each digit

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: 23040  # two rows of the full length

trainer:
  experiment_name: seven_tasks_orarl
