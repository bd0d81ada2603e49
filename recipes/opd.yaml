# Trains with on-policy distillation alone, on GSM8K's questions, on one node of 8 GPUs. GSM8K's reward function only
# fills the metrics. Prepare the data with verl's examples/data_preprocess/gsm8k.py, then run:
#
#   python -m verl.trainer.main_ppo --config-name opd [KEY=VALUE ...]
defaults:
  - ppo_trainer
  - orarl/opd
  - _self_

algorithm:
  adv_estimator: grpo
  orarl:
    teacher:
      path: Qwen/Qwen3-8B

data:
  train_files: ${oc.env:HOME}/data/gsm8k/train.parquet
  val_files: ${oc.env:HOME}/data/gsm8k/test.parquet
  train_batch_size: 64
  max_prompt_length: 512
  max_response_length: 1024
  apply_chat_template_kwargs:
    enable_thinking: false

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-1.7B
  rollout:
    name: vllm
    tensor_model_parallel_size: 1
    max_model_len: 8192  # If unset, vLLM wants cache for the model's whole context. Raise it with the lengths above.
    log_prob_micro_batch_size_per_gpu: 8  # the teacher uses this size too
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}  # so that a step has one update
    ppo_micro_batch_size_per_gpu: 8
    optim:
      lr: 2e-6
      weight_decay: 0

trainer:
  experiment_name: gsm8k_opd
  logger: [console, file]
  total_epochs: 1
  test_freq: 20
  save_freq: 50
