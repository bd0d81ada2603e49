# The paper's training settings (Li et al., arXiv 2608.20492) on GSM8K, whose worked solutions are the oracles.
# It has never run on a GPU. Prepare the data with verl's examples/data_preprocess/gsm8k.py, then:
#
#   python -m verl.trainer.main_ppo --config-dir recipes --config-name gsm8k
defaults:
  - ppo_trainer
  - _self_

algorithm:
  adv_estimator: orarl

data:
  train_files: ${oc.env:HOME}/data/gsm8k/train.parquet
  val_files: ${oc.env:HOME}/data/gsm8k/test.parquet
  train_batch_size: 64
  max_prompt_length: 512
  max_response_length: 1024

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B-Instruct-2507
  rollout:
    name: vllm
    n: 8
    temperature: 1.0
    top_p: 0.85
    tensor_model_parallel_size: 1
    log_prob_micro_batch_size_per_gpu: 8
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}  # one update for each batch
    ppo_micro_batch_size_per_gpu: 8
    optim:
      lr: 2.0e-6
      weight_decay: 0.0

trainer:
  experiment_name: gsm8k_orarl
  logger: [console]
  total_epochs: 1
  test_freq: 20
  save_freq: 50
