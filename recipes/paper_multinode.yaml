# Runs paper.yaml with a larger model, on a running Ray cluster of 4 nodes with 8 GPUs each. The learning rate is the
# paper's for a model of 9B parameters. Every node must see the data and the checkpoints under one path, here /shared.
#
#   orarl submit --address http://HEAD:8265 -- --config-name paper_multinode [KEY=VALUE ...]
defaults:
  - paper
  - _self_

data:
  train_files: /shared/data/video/train.parquet
  val_files: /shared/data/video/val.parquet

actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-9B
  actor:
    optim:
      lr: 1.0e-6
    fsdp_config:
      fsdp_size: 8  # shard within a node, and replicate across nodes

trainer:
  nnodes: 4
  experiment_name: paper_multinode_orarl
  default_local_dir: /shared/checkpoints/${trainer.experiment_name}
