# Trains Qwen2.5-VL-7B on Geometry3K under EasyR1, on one node of 8 GPUs. Run this in EasyR1's checkout:
#
#   orarl recipes easyr1/geometry3k --out .
#   python -m orarl.easyr1 config=geometry3k.yaml [KEY=VALUE ...]
#
# These samples hold only final answers, which are withheld as oracles, so their groups train as in GRPO. Add worked
# solutions in a column `solution`, or use the model's own with algorithm.orarl.oracle.own_successes=true.
data:
  train_files: hiyouga/geometry3k@train
  val_files: hiyouga/geometry3k@test
  prompt_key: problem
  format_prompt: examples/format_prompt/math.jinja
  max_prompt_length: 2048
  max_response_length: 2048
  rollout_batch_size: 64

algorithm:
  adv_estimator: orarl
  disable_kl: true

worker:
  actor:
    global_batch_size: ${data.rollout_batch_size}
    clip_ratio_high: 0.2
    model:
      model_path: Qwen/Qwen2.5-VL-7B-Instruct
      freeze_vision_tower: true
    optim:
      lr: 1.0e-6
      weight_decay: 0.0
  rollout:
    n: 8
    val_override_config: {n: 1, temperature: 0.0}
  reward:
    reward_function: examples/reward_function/math.py:compute_score

trainer:
  experiment_name: geometry3k_orarl
  logger: [console, file]
  total_epochs: 5
  val_freq: 20
  save_freq: 20
