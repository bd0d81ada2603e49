# Distils SmolLM2-360M-Instruct into SmolLM2-135M-Instruct beside rewards, on a laptop. It imitates the oracles, distils
# until the student stops gaining, and goes on with RL. The teacher may have any tokenizer. Prepare the data as for `text`:
#
#   python -m verl.trainer.main_ppo --config-name distil_cpu +orarl=cpu [KEY=VALUE ...]
defaults:
  - text
  - _self_

algorithm:
  orarl:
    teacher:
      path: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train_batch_size: 8
  max_prompt_length: 512
  max_response_length: 64

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    optim:
      lr: 1e-5  # for RL. The earlier stages have rates of their own.

trainer:
  experiment_name: distil_cpu
  default_local_dir: checkpoints/distil_cpu
  total_training_steps: 32
  total_epochs: 32
