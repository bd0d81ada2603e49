# Runs opd.yaml without a larger model. The teacher is a frozen copy of the initial student, which reads each question
# together with its worked solution.
#
#   python -m verl.trainer.main_ppo --config-name self_teaching [KEY=VALUE ...]
defaults:
  - opd
  - _self_

algorithm:
  orarl:
    teacher:
      path: ${actor_rollout_ref.model.path}
      template: |-
        {prompt}

        Here is a correct solution:
        {annotation}

        Now solve the problem in your own words, without mentioning that solution.

trainer:
  experiment_name: gsm8k_self_teaching
