# Teaches SmolLM2-135M-Instruct to call a calculator, from oracles that are lists of messages. It needs no GPU:
#
#   orarl recipes calculator --out . && python calculator.py
#   python -m verl.trainer.main_ppo --config-name calculator +orarl=cpu [KEY=VALUE ...]
defaults:
  - ppo_trainer
  - orarl/auto
  - _self_

data:
  train_files: calculator_train.parquet
  val_files: calculator_test.parquet
  train_batch_size: 4
  max_prompt_length: 64
  max_response_length: 64
  seed: 0

reward:
  custom_reward_function:
    path: calculator.py

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}
    ppo_micro_batch_size_per_gpu: 4
    optim:
      lr: 3.0e-6  # for RL. The first stage has a rate of its own.
  rollout:
    name: vllm
    n: 2
    log_prob_micro_batch_size_per_gpu: 4
    tensor_model_parallel_size: 1
    agent:
      default_agent_loop: tool_agent
    multi_turn:
      enable: true
      format: hermes
      function_tool_path: calculator.py
      max_assistant_turns: 2

trainer:
  experiment_name: calculator
  logger: [console, file]
  n_gpus_per_node: 1
  total_training_steps: 16
  test_freq: 16
