# @package _global_
# Trains with PPO's clipped loss, and keeps the policy near a teacher and near demonstrations. Add
# algorithm.orarl.teacher.path=MODEL and algorithm.orarl.offline.path=FILE, or set the weight of the term that you do
# not want to 0. This preset selects no estimator, for the reason that opd.yaml gives.
algorithm:
  orarl:
    console:
      brief: true
    teacher:
      path: null
    anchor:
      weight: 0.05
    offline:
      path: null
      weight: 0.15

actor_rollout_ref:
  rollout:
    n: 8
  actor:
    clip_ratio: 0.2
    clip_ratio_low: ${.clip_ratio}
    clip_ratio_high: ${.clip_ratio}
    entropy_coeff: 0.01

critic:
  enable: false
