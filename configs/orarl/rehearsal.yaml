# @package _global_
# Runs a GPU command on the CPU with its own engine, precision and packing. The values here are defaults that the
# command line can override. docs/check.md#rehearsing-a-gpu-command lists the few settings that the preset replaces
# whatever the command line says.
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
  default_local_dir: checkpoints/rehearsal/${trainer.project_name}/${trainer.experiment_name}  # where no other run resumes

# Start as few auxiliary processes as possible, because each of them imports torch and verl.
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
