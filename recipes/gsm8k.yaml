# Trains on GSM8K with the paper's settings, on one node of 8 GPUs. The worked solutions are the oracles.
# Prepare the data with verl's examples/data_preprocess/gsm8k.py, then run:
#
#   python -m verl.trainer.main_ppo --config-name gsm8k [KEY=VALUE ...]
defaults:
  - ppo_trainer
  - orarl/paper
  - _self_

data:
  train_files: ${oc.env:HOME}/data/gsm8k/train.parquet
  val_files: ${oc.env:HOME}/data/gsm8k/test.parquet
  max_prompt_length: 512
  max_response_length: 1024

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B-Instruct-2507
  rollout:
    name: vllm
    tensor_model_parallel_size: 1
    max_model_len: 8192  # If unset, vLLM wants cache for the model's whole context. Raise it with the lengths above.
    log_prob_micro_batch_size_per_gpu: 8
  actor:
    ppo_micro_batch_size_per_gpu: 8
    freeze_vision_tower: false  # this model has no vision tower

trainer:
  experiment_name: gsm8k_orarl
  logger: [console, file]
  test_freq: 20
  save_freq: 50
