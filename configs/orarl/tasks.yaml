# @package _global_
# Makes the built-in tasks the reward function, for data from `orarl data prepare`. This preset selects no estimator, so
# GRPO can use it too.
reward:
  custom_reward_function:
    path: pkg://orarl
    name: compute_score
