# @package _global_
# Trains with on-policy distillation. Add algorithm.orarl.teacher.path=MODEL.
# This preset selects no estimator, so that it combines with the method's presets in any order. verl's default
# estimator would start a critic, so the plugin replaces it with grpo at launch.
algorithm:
  orarl:
    console:
      brief: true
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
