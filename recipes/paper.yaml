# Trains the paper's model, Qwen3.5-4B, with the paper's settings and a frozen vision tower, on one node of 8 GPUs.
# The lengths are our choice. Install flash-linear-attention and causal-conv1d, without which the model's recurrent
# layers are slow. On an H100 or H200 under Triton 3.4 to 3.7.0, the first of these also needs tilelang and nvcc.
# Prepare the data with `orarl data prepare`, then run:
#
#   python -m verl.trainer.main_ppo --config-name paper [KEY=VALUE ...]
defaults:
  - ppo_trainer
  - orarl/paper
  - orarl/tasks
  - _self_

data:
  train_files: ${oc.env:HOME}/data/video/train.parquet
  val_files: ${oc.env:HOME}/data/video/val.parquet
  max_prompt_length: 16384
  max_response_length: 512
  apply_chat_template_kwargs:
    enable_thinking: false  # The oracles of the paper's tasks hold no reasoning.

actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-4B
  rollout:
    name: vllm
    tensor_model_parallel_size: 1
    max_model_len: 32768  # If unset, vLLM wants cache for the model's whole context. Raise it with the lengths above.
  actor:
    strategy: fsdp2
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 33792  # two rows of the full length

trainer:
  experiment_name: paper_orarl
  logger: [console, file]
  test_freq: 50
  save_freq: 50
