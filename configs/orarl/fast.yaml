# @package _global_
# Turns on the fast paths for plain GRPO. OraRL and distillation have them without this preset.
algorithm:
  orarl:
    console:
      brief: true
    speed:
      skip_old_pass: true
      response_logits: true
      shared_prompt: true
