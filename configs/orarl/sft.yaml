# @package _global_
# Trains on the likelihood of the oracles alone, which is supervised fine-tuning.
algorithm:
  adv_estimator: orarl
  orarl:
    advantages: sft

actor_rollout_ref:
  rollout:
    n: 1  # this rollout only fills the reward and length metrics
    temperature: 1.0  # verl divides the logits by it in training too
  actor:
    policy_loss:
      loss_mode: gpg  # -advantage * log-probability, with no ratio to clip
