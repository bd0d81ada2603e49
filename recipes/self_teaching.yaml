# opd.yaml without a larger model: the teacher is the student as it starts, reading each question with its worked
# solution. It has never run on a GPU.
#
#   python -m verl.trainer.main_ppo --config-dir recipes --config-name self_teaching [KEY=VALUE ...]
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
