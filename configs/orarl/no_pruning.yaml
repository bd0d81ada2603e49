# @package _global_
# No row is dropped, so every rollout trains.
algorithm:
  adv_estimator: orarl
  orarl:
    console:
      brief: true
    prune: false
