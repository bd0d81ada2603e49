# Adds a teacher to gsm8k.yaml. OraRL trains on the kept rows, and OPD trains on those of them that the student sampled.
# The weight of OPD is a starting point.
#
#   python -m verl.trainer.main_ppo --config-name orarl_opd [KEY=VALUE ...]
defaults:
  - gsm8k
  - orarl/opd
  - _self_

algorithm:
  orarl:
    teacher:
      path: Qwen/Qwen3-30B-A3B-Instruct-2507
      offload: true
    opd:
      weight: 0.1  # OraRL's advantages are below 1, and OPD's reach 10

trainer:
  experiment_name: gsm8k_orarl_opd
