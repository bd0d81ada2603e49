# @package _global_
# Trains the paper's naive baseline, which is GRPO with the oracle as one more row of its group.
algorithm:
  adv_estimator: orarl
  orarl:
    console:
      brief: true
    advantages: grpo
    prune: false
    correct: false
