# Trains with +orarl=auto on labels, short texts or choices, on one node of 8 GPUs. These commands start from a table:
#
#   orarl data prepare tickets.csv --task label --field question=text --field answer=label --held-out 64 \
#       --out data/train.parquet
#   python -m verl.trainer.main_ppo --config-name text [KEY=VALUE ...]
defaults:
  - ppo_trainer
  - orarl/auto
  - orarl/tasks
  - _self_

data:
  train_files: data/train.parquet
  val_files: data/train.held_out.parquet
  train_batch_size: 32
  max_prompt_length: 2048
  max_response_length: 128
  apply_chat_template_kwargs:
    enable_thinking: false  # Such annotations hold no reasoning.

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B-Instruct-2507
  rollout:
    name: vllm
    n: 8
    tensor_model_parallel_size: 1
    max_model_len: 8192  # If unset, vLLM wants cache for the model's whole context. Raise it with the lengths above.
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}
    use_dynamic_bsz: true

trainer:
  experiment_name: text_orarl
  default_local_dir: checkpoints/text
  logger: [console, file]
  total_epochs: 2
  test_freq: 50
  save_freq: 50
