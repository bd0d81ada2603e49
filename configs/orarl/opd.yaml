# @package _global_
# On-policy distillation. Add algorithm.orarl.teacher.path=MODEL.
# It leaves the estimator alone, so that it combines with the method's presets in any order. verl's default, which
# would start a critic, becomes grpo at launch.
algorithm:
  orarl:
    teacher:
      path: null

actor_rollout_ref:
  rollout:
    n: 8
  actor:
    policy_loss:
      loss_mode: opd

critic:
  enable: false
