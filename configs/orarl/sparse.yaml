# @package _global_
# Use this if few rollouts earn a reward. The oracle then keeps a large advantage in a group whose rollouts all fail.
algorithm:
  adv_estimator: orarl
  orarl:
    console:
      brief: true
    oracle_boost: 1.0
