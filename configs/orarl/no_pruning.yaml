# @package _global_
# Every rollout trains.
algorithm:
  adv_estimator: orarl
  orarl:
    prune: false
