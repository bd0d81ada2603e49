# @package _global_
# +orarl=rehearsal runs a GPU command on the CPU with its own engine, precision and packing. These are defaults that
# the command line can override; docs/cpu.md lists the few settings that the preset replaces whatever that says.
ray_kwargs:
  ray_init:
    runtime_env:
      env_vars:
        VERL_PLATFORM: orarl_cpu  # these three are explained in cpu.yaml
        VERL_DISABLE_FLASH_ATTN_CE: "1"
        TQ_NUM_THREADS: "1"
        ORARL_REHEARSAL: "1"

trainer:
  device: cpu
  logger: [console]

# One of each helper process: every one imports torch and verl.
data:
  dataloader_num_workers: 0
reward:
  num_workers: 1
transfer_queue:
  backend:
    SimpleStorage:
      num_data_storage_units: 1
actor_rollout_ref:
  rollout:
    agent:
      num_workers: 1
