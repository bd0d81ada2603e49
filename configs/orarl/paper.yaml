# @package _global_
# These are the training settings of Li et al., arXiv 2608.20492, for a model of 4B parameters. For a model of 9B, the
# paper lowers the learning rate to 1e-6.
algorithm:
  adv_estimator: orarl
  use_kl_in_reward: false
  orarl:
    console:
      brief: true

data:
  train_batch_size: 64

actor_rollout_ref:
  rollout:
    n: 8
    temperature: 1.0
    top_p: 0.85
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}  # so that a step has one update
    ppo_epochs: 1
    clip_ratio: 0.2
    loss_agg_mode: token-mean
    use_kl_loss: false
    freeze_vision_tower: true
    optim:
      lr: 2.0e-6
      weight_decay: 0.0
      clip_grad: 1.0

trainer:
  total_epochs: 1
