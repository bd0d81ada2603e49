# @package _global_
# Supervised training on the oracles alone.
algorithm:
  adv_estimator: orarl
  orarl:
    advantages: sft

actor_rollout_ref:
  rollout:
    n: 1  # for the reward and length metrics only
    temperature: 1.0  # verl divides the logits by it in training too
  actor:
    policy_loss:
      loss_mode: gpg  # -advantage * log-probability, with no ratio to clip
