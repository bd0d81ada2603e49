# Trains all weights of a 7B model with +orarl=auto, on one node of 8 GPUs of 80 GB. Prepare the data as for `text`:
#
#   python -m verl.trainer.main_ppo --config-name text_7b [KEY=VALUE ...]
defaults:
  - text
  - _self_

data:
  train_batch_size: 128
  max_response_length: 1024

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-7B-Instruct
  rollout:
    gpu_memory_utilization: 0.5  # The rest holds this rank's shard of the weights and of the optimizer, about 11 GB.
  actor:
    strategy: fsdp2
    ppo_max_token_len_per_gpu: 12288
    optim:
      lr: 1e-6

trainer:
  experiment_name: text_7b_orarl
  default_local_dir: checkpoints/text_7b
