# Runs a few steps of gsm8k.yaml with a small model, to check the data and the oracles without a GPU:
#
#   python -m verl.trainer.main_ppo --config-name gsm8k_cpu +orarl=cpu [KEY=VALUE ...]
defaults:
  - gsm8k
  - _self_

data:
  train_batch_size: 4
  val_max_samples: 16
  max_response_length: 256
  seed: 0

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct

trainer:
  experiment_name: gsm8k_orarl_cpu
  total_training_steps: 3
  val_before_train: false
  save_freq: -1
