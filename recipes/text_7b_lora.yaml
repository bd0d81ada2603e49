# Trains a LoRA adapter on a 7B model with +orarl=auto, on one GPU of 80 GB. Prepare the data as for `text`:
#
#   python -m verl.trainer.main_ppo --config-name text_7b_lora [KEY=VALUE ...]
defaults:
  - text_7b
  - _self_

data:
  train_batch_size: 32

actor_rollout_ref:
  model:
    lora_rank: 32
    lora_alpha: 32
  rollout:
    load_format: safetensors  # vLLM reads the frozen weights itself, and gets only the adapter after each step.
    gpu_memory_utilization: 0.4  # The actor's frozen weights take 30 GB beside it.
  actor:
    ppo_max_token_len_per_gpu: 8192
    optim:
      lr: 1e-5

trainer:
  n_gpus_per_node: 1
  experiment_name: text_7b_lora_orarl
  default_local_dir: checkpoints/text_7b_lora
