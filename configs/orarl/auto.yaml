# @package _global_
# One setting for any data. See docs/method.md#the-preset-auto.
algorithm:
  adv_estimator: orarl
  orarl:
    console:
      brief: true
    oracle_boost: 4.0
    boost_weight: shortfall  # an oracle is boosted as far as its group's rollouts fall short of it, in the mean
    drop_weightless: true
    imitation:
      enable: true  # imitate the oracles first, and keep that only if it helps
    oracle:
      own_successes: true
    sampling:
      adaptive: true  # rollout.n becomes a budget
