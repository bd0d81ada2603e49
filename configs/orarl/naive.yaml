# @package _global_
# The paper's naive baseline: GRPO, with the oracle as one more row of its group.
algorithm:
  adv_estimator: orarl
  orarl:
    advantages: grpo
    prune: false
    correct: false
