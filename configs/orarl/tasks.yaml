# @package _global_
# Scores with orarl's tasks, for data from `orarl data prepare`. It chooses no estimator, so GRPO can use it too.
reward:
  custom_reward_function:
    path: pkg://orarl
    name: compute_score
