# Runs gsm8k.yaml on MATH, on one node of 8 GPUs. Prepare the data with verl's examples/data_preprocess/math_dataset.py.
# That script drops each problem's `solution`, so change it to keep the solution in extra_info.solution. Without the
# solutions there is no oracle to train on. To use the model's own successes instead, add
# +orarl=auto algorithm.orarl.oracle.key=null.
#
#   python -m verl.trainer.main_ppo --config-name math [KEY=VALUE ...]
defaults:
  - gsm8k
  - _self_

algorithm:
  orarl:
    oracle:
      key: extra_info.solution  # so that data without the solutions is refused

data:
  train_files: ${oc.env:HOME}/data/math/train.parquet
  val_files: ${oc.env:HOME}/data/math/test.parquet
  max_prompt_length: 1024
  max_response_length: 3072
  filter_overlong_prompts: true

actor_rollout_ref:
  actor:
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 16384

trainer:
  experiment_name: math_orarl
