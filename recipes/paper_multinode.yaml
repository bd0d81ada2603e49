# paper.yaml with a larger model and the paper's rate for one of 9B, on a running Ray cluster of 4 nodes of 8 GPUs.
# It has never run. Every node must see the data and the checkpoints under one path, /shared here.
#
#   scripts/submit.sh --working-dir recipes -- --config-dir . --config-name paper_multinode [KEY=VALUE ...]
defaults:
  - paper
  - _self_

data:
  train_files: /shared/data/video/train.parquet
  val_files: /shared/data/video/val.parquet

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-VL-8B-Instruct
  actor:
    optim:
      lr: 1.0e-6
    fsdp_config:
      fsdp_size: 8  # shard within a node, and replicate across nodes

trainer:
  nnodes: 4
  experiment_name: paper_multinode_orarl
  default_local_dir: /shared/checkpoints/${trainer.experiment_name}
