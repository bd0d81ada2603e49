# @package _global_
# For rewards that few rollouts earn: the oracle keeps a large advantage where every rollout fails.
algorithm:
  adv_estimator: orarl
  orarl:
    oracle_boost: 1.0
