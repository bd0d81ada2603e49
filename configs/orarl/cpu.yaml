# @package _global_
# Runs a verl command without a GPU. The values here are defaults that the command line can override.
# docs/check.md#the-quick-preset lists the hardware settings that the preset replaces whatever the command line says.
ray_kwargs:
  ray_init:
    runtime_env:
      env_vars:
        VERL_PLATFORM: orarl_cpu  # turns the CPU back end on, in the launcher and in every Ray worker
        VERL_DISABLE_FLASH_ATTN_CE: "1"  # verl uses this CUDA kernel wherever it is installed
        TQ_NUM_THREADS: "1"  # TransferQueue's default of 8 logs a warning for every row on fewer cores

trainer:
  device: cpu
  n_gpus_per_node: 1  # the number of ranks
  logger: [console]

# Start as few auxiliary processes as possible, because each of them imports torch and verl.
data:
  dataloader_num_workers: 0
reward:
  num_workers: 1
transfer_queue:
  backend:
    SimpleStorage:
      num_data_storage_units: 1

# Micro-batches of one row divide every batch and need the least memory. Larger ones are faster.
actor_rollout_ref:
  model:
    enable_gradient_checkpointing: false
  actor:
    ppo_micro_batch_size_per_gpu: 1
  ref:
    log_prob_micro_batch_size_per_gpu: 1
  rollout:
    log_prob_micro_batch_size_per_gpu: 1
    agent:
      num_workers: 1
critic:
  ppo_micro_batch_size_per_gpu: 1
  model:
    path: ${actor_rollout_ref.model.path}
    enable_gradient_checkpointing: false
