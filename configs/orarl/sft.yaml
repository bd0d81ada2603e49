# @package _global_
# Trains on the likelihood of the oracles alone, which is supervised fine-tuning. It samples nothing.
algorithm:
  adv_estimator: orarl
  orarl:
    console:
      brief: true
    advantages: sft
