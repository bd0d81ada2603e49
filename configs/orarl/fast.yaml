# @package _global_
# The fast paths for plain GRPO. OraRL and distillation have them without this.
algorithm:
  orarl:
    speed:
      skip_old_pass: true
      response_logits: true
      shared_prompt: true
