# Distils SmolLM2-360M-Instruct into SmolLM2-135M-Instruct without a GPU. Use the data of opd.yaml, or any other
# prompts. docs/results.md#distillation compares OPD with other ways to distil.
#
#   python -m verl.trainer.main_ppo --config-name opd_cpu +orarl=cpu [KEY=VALUE ...]
defaults:
  - opd
  - _self_

algorithm:
  orarl:
    teacher:
      path: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train_batch_size: 8
  max_response_length: 48
  seed: 0

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  rollout:
    n: 1
    log_prob_micro_batch_size_per_gpu: 4
  actor:
    ppo_micro_batch_size_per_gpu: 4
    optim:
      lr: 2e-5
      lr_scheduler_type: cosine
    checkpoint:
      save_contents: [model, optimizer, extra, hf_model]

trainer:
  experiment_name: gsm8k_opd_cpu
  total_training_steps: 16
  val_before_train: false
  test_freq: -1
