arguments:
  CorrectionConfig:
    rms_match: {kind: POSITIONAL_OR_KEYWORD, position: 0, default: true}
    rms_min_scale: {kind: POSITIONAL_OR_KEYWORD, position: 1, default: 0.25}
    sigma_policy_floor: {kind: POSITIONAL_OR_KEYWORD, position: 2, default: 0.001}
    eps: {kind: POSITIONAL_OR_KEYWORD, position: 3, default: 1.0e-06}
  OraRLConfig:
    gain_gamma: {kind: POSITIONAL_OR_KEYWORD, position: 0, default: 0.25}
    oracle_scale: {kind: POSITIONAL_OR_KEYWORD, position: 1, default: 2.0}
    oracle_gap_beta: {kind: POSITIONAL_OR_KEYWORD, position: 2, default: 2.0}
    oracle_cap_ratio: {kind: POSITIONAL_OR_KEYWORD, position: 3, default: 1.2}
    oracle_cap_min: {kind: POSITIONAL_OR_KEYWORD, position: 4, default: 0.05}
    oracle_cap_max: {kind: POSITIONAL_OR_KEYWORD, position: 5, default: 1.0}
    keep_positive: {kind: POSITIONAL_OR_KEYWORD, position: 6, default: 1}
    keep_negative: {kind: POSITIONAL_OR_KEYWORD, position: 7, default: 2}
    rms_match: {kind: POSITIONAL_OR_KEYWORD, position: 8, default: true}
    rms_min_scale: {kind: POSITIONAL_OR_KEYWORD, position: 9, default: 0.25}
    sigma_floor: {kind: POSITIONAL_OR_KEYWORD, position: 10, default: 0.001}
    reward_range:
      kind: POSITIONAL_OR_KEYWORD
      position: 11
      default: [0, 1]
    oracle_boost: {kind: POSITIONAL_OR_KEYWORD, position: 12, default: 0.0}
    prune: {kind: POSITIONAL_OR_KEYWORD, position: 13, default: true}
    correct: {kind: POSITIONAL_OR_KEYWORD, position: 14, default: true}
    advantages: {kind: POSITIONAL_OR_KEYWORD, position: 15, default: orarl}
  PostSelectionReference:
    policy_rms: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    sigma_policy: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    policy_rows: {kind: POSITIONAL_OR_KEYWORD, position: 2}
  apply_post_selection_correction:
    data: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    references: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    config: {kind: KEYWORD_ONLY, default: null}
    rms_match: {kind: KEYWORD_ONLY, default: null}
    rms_min_scale: {kind: KEYWORD_ONLY, default: null}
    sigma_policy_floor: {kind: KEYWORD_ONLY, default: null}
    eps: {kind: KEYWORD_ONLY, default: null}
    group_key: {kind: KEYWORD_ONLY, default: uid}
    oracle_key: {kind: KEYWORD_ONLY, default: is_oracle_row}
  capture_pre_selection_references:
    data: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    reward_key: {kind: KEYWORD_ONLY, default: null}
    group_key: {kind: KEYWORD_ONLY, default: uid}
    oracle_key: {kind: KEYWORD_ONLY, default: is_oracle_row}
  compute_score:
    data_source: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    solution_str: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    ground_truth: {kind: POSITIONAL_OR_KEYWORD, position: 2}
    extra_info: {kind: POSITIONAL_OR_KEYWORD, position: 3, default: null}
    '**': {kind: VAR_KEYWORD}
  correct_post_selection_group:
    active_advantages: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    is_oracle_row: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    reference: {kind: KEYWORD_ONLY}
    config: {kind: KEYWORD_ONLY, default: null}
    rms_match: {kind: KEYWORD_ONLY, default: null}
    rms_min_scale: {kind: KEYWORD_ONLY, default: null}
    sigma_policy_floor: {kind: KEYWORD_ONLY, default: null}
    eps: {kind: KEYWORD_ONLY, default: null}
  distributed_masked_mean:
    local_tensor: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    local_mask: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    group: {kind: KEYWORD_ONLY, default: null}
  distributed_mean_max_min_std:
    local_tensor: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    compute_max: {kind: POSITIONAL_OR_KEYWORD, position: 1, default: true}
    compute_min: {kind: POSITIONAL_OR_KEYWORD, position: 2, default: true}
    compute_std: {kind: POSITIONAL_OR_KEYWORD, position: 3, default: true}
    group: {kind: KEYWORD_ONLY, default: null}
  masked_mean:
    values: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    mask: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    axis: {kind: POSITIONAL_OR_KEYWORD, position: 2, default: null}
  oracle_text:
    data_source: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    ground_truth: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    extra_info: {kind: POSITIONAL_OR_KEYWORD, position: 2, default: null}
  plan_step:
    rewards: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    group_ids: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    is_oracle: {kind: POSITIONAL_OR_KEYWORD, position: 2}
    config: {kind: POSITIONAL_OR_KEYWORD, position: 3}
    scores: {kind: KEYWORD_ONLY, default: null}
  register_task:
    name: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    score: {kind: KEYWORD_ONLY}
    oracle: {kind: KEYWORD_ONLY}
    parse: {kind: KEYWORD_ONLY, default: null}
    instruction: {kind: KEYWORD_ONLY, default: ''}
  response_token_logps:
    logits: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    response_ids: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    response_start: {kind: POSITIONAL_OR_KEYWORD, position: 2}
  sampled_token_opd_loss:
    student_logp: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    teacher_logp: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    valid_mask: {kind: POSITIONAL_OR_KEYWORD, position: 2, default: null}
    advantage_clip: {kind: POSITIONAL_OR_KEYWORD, position: 3, default: 10.0}
registries:
  estimator orarl:
    token_level_rewards: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    response_mask: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    index: {kind: POSITIONAL_OR_KEYWORD, position: 2}
    config: {kind: POSITIONAL_OR_KEYWORD, position: 3, default: null}
    is_oracle: {kind: POSITIONAL_OR_KEYWORD, position: 4, default: null}
    '**': {kind: VAR_KEYWORD}
  policy loss opd:
    old_log_prob: {kind: POSITIONAL_OR_KEYWORD, position: 0}
    log_prob: {kind: POSITIONAL_OR_KEYWORD, position: 1}
    advantages: {kind: POSITIONAL_OR_KEYWORD, position: 2}
    response_mask: {kind: POSITIONAL_OR_KEYWORD, position: 3}
    loss_agg_mode: {kind: POSITIONAL_OR_KEYWORD, position: 4, default: token-mean}
    config: {kind: POSITIONAL_OR_KEYWORD, position: 5, default: null}
    rollout_is_weights: {kind: POSITIONAL_OR_KEYWORD, position: 6, default: null}
    teacher_log_prob: {kind: POSITIONAL_OR_KEYWORD, position: 7, default: null}
    is_oracle: {kind: KEYWORD_ONLY, default: null}
    sampled_tokens: {kind: KEYWORD_ONLY, default: null}
    uses_ratio: {kind: KEYWORD_ONLY, default: false}
    settings:
      kind: KEYWORD_ONLY
      default: {weight: 1, task_weight: 0, advantage_clip: 10.0}
commands:
  orarl:
    --version: {values: 0, required: false, repeats: false}
  orarl demo:
    positional: {values: '*', required: false, repeats: false}
  orarl doctor:
    positional: {values: '*', required: false, repeats: false}
    --config-dir: {values: 1, required: false, repeats: false}
    -cd: {values: 1, required: false, repeats: false}
    --config-path: {values: 1, required: false, repeats: false}
    -cp: {values: 1, required: false, repeats: false}
    --config-name: {values: 1, required: false, repeats: false}
    -cn: {values: 1, required: false, repeats: false}
    --samples: {values: 1, required: false, repeats: false, default: 1000}
  orarl data: {}
  orarl data prepare:
    positional: {values: +, required: true, repeats: false}
    --out: {values: 1, required: true, repeats: false}
    --trainer: {values: 1, required: false, repeats: false}
    --task: {values: 1, required: false, repeats: false}
    --register: {values: 1, required: false, repeats: true}
    --layout: {values: 1, required: false, repeats: false}
    --field: {values: 1, required: false, repeats: true}
    --split: {values: 1, required: false, repeats: false}
    --name: {values: 1, required: false, repeats: false}
    --boxes: {values: 1, required: false, repeats: false}
    --option-numbers: {values: 1, required: false, repeats: false}
    --late-spans: {values: 1, required: false, repeats: false}
    --media-root: {values: 1, required: false, repeats: false}
    --missing-media: {values: 1, required: false, repeats: false}
    --fps: {values: 1, required: false, repeats: false}
    --max-frames: {values: 1, required: false, repeats: false}
    --frame-pixels: {values: 1, required: false, repeats: false}
    --image-pixels: {values: 1, required: false, repeats: false}
    --quota: {values: 1, required: false, repeats: false}
    --held-out: {values: 1, required: false, repeats: false}
    --max-per-media: {values: 1, required: false, repeats: false}
    --benchmark: {values: 1, required: false, repeats: true}
    --allow-shortfall: {values: 0, required: false, repeats: false}
    --seed: {values: 1, required: false, repeats: false}
  orarl data check:
    positional: {values: +, required: true, repeats: false}
    --val:
      values: +
      required: false
      repeats: false
      default: []
    --json: {values: 0, required: false, repeats: false, default: false}
    --examples: {values: 1, required: false, repeats: false, default: 3}
    --skip-media: {values: 0, required: false, repeats: false, default: false}
    --reward: {values: 1, required: false, repeats: false}
    --register:
      values: 1
      required: false
      repeats: true
      default: []
    --reward-name: {values: 1, required: false, repeats: false, default: compute_score}
    --reward-kwargs:
      values: 1
      required: false
      repeats: false
      default: {}
    --full-score: {values: 1, required: false, repeats: false, default: 1.0}
    --tokenizer: {values: 1, required: false, repeats: false}
    --max-response-length: {values: 1, required: false, repeats: false}
    --chat-template-kwargs:
      values: 1
      required: false
      repeats: false
      default: {}
    --trust-remote-code: {values: 0, required: false, repeats: false, default: false}
    --oracle-key: {values: 1, required: false, repeats: false}
    --oracle-template: {values: 1, required: false, repeats: false}
    --prompt-key: {values: 1, required: false, repeats: false, default: prompt}
    --image-key: {values: 1, required: false, repeats: false, default: images}
    --video-key: {values: 1, required: false, repeats: false, default: videos}
    --trainer: {values: 1, required: false, repeats: false}
    --answer-key: {values: 1, required: false, repeats: false}
    --image-dir: {values: 1, required: false, repeats: false}
  orarl eval:
    --predictions: {values: +, required: false, repeats: false}
    --json: {values: 0, required: false, repeats: false, default: false}
    --reward: {values: 1, required: false, repeats: false}
    --register:
      values: 1
      required: false
      repeats: true
      default: []
    --reward-name: {values: 1, required: false, repeats: false, default: compute_score}
    --reward-kwargs:
      values: 1
      required: false
      repeats: false
      default: {}
    --model: {values: 1, required: false, repeats: false}
    --data: {values: +, required: false, repeats: false}
    --out: {values: 1, required: false, repeats: false}
    --server: {values: 1, required: false, repeats: false}
    --api-key-env: {values: 1, required: false, repeats: false}
    --max-tokens: {values: 1, required: false, repeats: false, default: 1024}
    --batch-size: {values: 1, required: false, repeats: false, default: 16}
    --chat-template-kwargs:
      values: 1
      required: false
      repeats: false
      default: {}
    --trust-remote-code: {values: 0, required: false, repeats: false, default: false}
    --prompt-key: {values: 1, required: false, repeats: false, default: prompt}
    --image-key: {values: 1, required: false, repeats: false, default: images}
    --video-key: {values: 1, required: false, repeats: false, default: videos}
  orarl compare:
    positional: {values: '*', required: false, repeats: false}
    --config-dir: {values: 1, required: false, repeats: false}
    -cd: {values: 1, required: false, repeats: false}
    --config-path: {values: 1, required: false, repeats: false}
    -cp: {values: 1, required: false, repeats: false}
    --config-name: {values: 1, required: false, repeats: false}
    -cn: {values: 1, required: false, repeats: false}
    --out: {values: 1, required: false, repeats: false, default: outputs/compare}
    --methods:
      values: 1
      required: false
      repeats: false
      default: [grpo, orarl]
    --seeds:
      values: 1
      required: false
      repeats: false
      default: [0, 1, 2]
    --lrs:
      values: 1
      required: false
      repeats: false
      default: []
    --jobs: {values: 1, required: false, repeats: false, default: 1}
    --address: {values: 1, required: false, repeats: false}
    --runtime-env-json:
      values: 1
      required: false
      repeats: false
      default: {}
  orarl report:
    positional: {values: +, required: true, repeats: false}
    --out: {values: 1, required: false, repeats: false, default: report.html}
  orarl teacher: {}
  orarl teacher generate:
    --teacher: {values: 1, required: true, repeats: false}
    --data: {values: +, required: true, repeats: false}
    --out: {values: 1, required: true, repeats: false}
    --prompt-key: {values: 1, required: false, repeats: false, default: prompt}
    --origin: {values: 1, required: false, repeats: false, default: teacher}
    --max-tokens: {values: 1, required: false, repeats: false, default: 512}
    --batch-size: {values: 1, required: false, repeats: false, default: 16}
    --chat-template-kwargs:
      values: 1
      required: false
      repeats: false
      default: {}
    --trust-remote-code: {values: 0, required: false, repeats: false, default: false}
settings:
  gain_gamma: 0.25
  oracle_scale: 2.0
  oracle_gap_beta: 2.0
  oracle_cap_ratio: 1.2
  oracle_cap_min: 0.05
  oracle_cap_max: 1.0
  keep_positive: 1
  keep_negative: 2
  rms_match: true
  rms_min_scale: 0.25
  sigma_floor: 0.001
  reward_range: [0, 1]
  oracle_boost: 0.0
  prune: true
  correct: true
  advantages: orarl
  teacher.path: null
  teacher.temperature: null
  teacher.offload: false
  teacher.template: null
  opd.weight: 0.0
  opd.task_weight: 1.0
  opd.advantage_clip: 10.0
  anchor.weight: 0.0
  anchor.reverse: false
  offline.path: null
  offline.weight: 0.0
  offline.origin_weights: {}
  offline.preferred_weight: 0.0
  offline.batch_size: null
  offline.warmup_steps: 0
  scaling.per_task: false
  scaling.floor: 0.05
  guards.on_nonfinite: stop
  guards.max_skips: 3
  guards.kl_every: 0
  guards.kl_rows: 8
  guards.kl_limit: null
  oracle.key: null
  oracle.template: null
  speed.skip_old_pass: true
  speed.response_logits: true
  speed.shared_prompt: true
presets:
  anchored.yaml: {algorithm.orarl.teacher.path: null, algorithm.orarl.anchor.weight: 0.05, algorithm.orarl.offline.path: null,
    algorithm.orarl.offline.weight: 0.15, actor_rollout_ref.rollout.n: 8, actor_rollout_ref.actor.clip_ratio: 0.2, actor_rollout_ref.actor.clip_ratio_low: '${.clip_ratio}',
    actor_rollout_ref.actor.clip_ratio_high: '${.clip_ratio}', actor_rollout_ref.actor.entropy_coeff: 0.01, critic.enable: false}
  cpu.yaml:
    ray_kwargs.ray_init.runtime_env.env_vars.VERL_PLATFORM: orarl_cpu
    ray_kwargs.ray_init.runtime_env.env_vars.VERL_DISABLE_FLASH_ATTN_CE: '1'
    ray_kwargs.ray_init.runtime_env.env_vars.TQ_NUM_THREADS: '1'
    trainer.device: cpu
    trainer.n_gpus_per_node: 1
    trainer.logger: [console]
    data.dataloader_num_workers: 0
    reward.num_workers: 1
    transfer_queue.backend.SimpleStorage.num_data_storage_units: 1
    actor_rollout_ref.model.enable_gradient_checkpointing: false
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu: 1
    actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu: 1
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu: 1
    actor_rollout_ref.rollout.agent.num_workers: 1
    critic.ppo_micro_batch_size_per_gpu: 1
    critic.model.path: ${actor_rollout_ref.model.path}
    critic.model.enable_gradient_checkpointing: false
  fast.yaml: {algorithm.orarl.speed.skip_old_pass: true, algorithm.orarl.speed.response_logits: true, algorithm.orarl.speed.shared_prompt: true}
  naive.yaml: {algorithm.adv_estimator: orarl, algorithm.orarl.advantages: grpo, algorithm.orarl.prune: false, algorithm.orarl.correct: false}
  no_correction.yaml: {algorithm.adv_estimator: orarl, algorithm.orarl.correct: false}
  no_pruning.yaml: {algorithm.adv_estimator: orarl, algorithm.orarl.prune: false}
  opd.yaml: {algorithm.orarl.teacher.path: null, actor_rollout_ref.rollout.n: 8, actor_rollout_ref.actor.policy_loss.loss_mode: opd,
    critic.enable: false}
  paper.yaml: {algorithm.adv_estimator: orarl, algorithm.use_kl_in_reward: false, data.train_batch_size: 64, actor_rollout_ref.rollout.n: 8,
    actor_rollout_ref.rollout.temperature: 1.0, actor_rollout_ref.rollout.top_p: 0.85, actor_rollout_ref.actor.ppo_mini_batch_size: '${data.train_batch_size}',
    actor_rollout_ref.actor.ppo_epochs: 1, actor_rollout_ref.actor.clip_ratio: 0.2, actor_rollout_ref.actor.loss_agg_mode: token-mean,
    actor_rollout_ref.actor.use_kl_loss: false, actor_rollout_ref.actor.freeze_vision_tower: true, actor_rollout_ref.actor.optim.lr: 2.0e-06,
    actor_rollout_ref.actor.optim.weight_decay: 0.0, actor_rollout_ref.actor.optim.clip_grad: 1.0, trainer.total_epochs: 1}
  sft.yaml: {algorithm.adv_estimator: orarl, algorithm.orarl.advantages: sft, actor_rollout_ref.rollout.n: 1, actor_rollout_ref.rollout.temperature: 1.0,
    actor_rollout_ref.actor.policy_loss.loss_mode: gpg}
  sparse.yaml: {algorithm.adv_estimator: orarl, algorithm.orarl.oracle_boost: 1.0}
  tasks.yaml: {reward.custom_reward_function.path: 'pkg://orarl', reward.custom_reward_function.name: compute_score}
recipes:
  easyr1/geometry3k.yaml:
    data.train_files: hiyouga/geometry3k@train
    data.val_files: hiyouga/geometry3k@test
    data.prompt_key: problem
    data.format_prompt: examples/format_prompt/math.jinja
    data.max_prompt_length: 2048
    data.max_response_length: 2048
    data.rollout_batch_size: 64
    algorithm.adv_estimator: orarl
    algorithm.disable_kl: true
    worker.actor.global_batch_size: ${data.rollout_batch_size}
    worker.actor.clip_ratio_high: 0.2
    worker.actor.model.model_path: Qwen/Qwen2.5-VL-7B-Instruct
    worker.actor.model.freeze_vision_tower: true
    worker.actor.optim.lr: 1.0e-06
    worker.actor.optim.weight_decay: 0.0
    worker.rollout.n: 8
    worker.rollout.val_override_config.n: 1
    worker.rollout.val_override_config.temperature: 0.0
    worker.reward.reward_function: examples/reward_function/math.py:compute_score
    trainer.experiment_name: geometry3k_orarl
    trainer.logger: [console, file]
    trainer.total_epochs: 5
    trainer.val_freq: 20
    trainer.save_freq: 20
  easyr1/math.yaml:
    data.train_files: hiyouga/math12k@train
    data.val_files: hiyouga/math12k@test
    data.prompt_key: problem
    data.format_prompt: examples/format_prompt/math.jinja
    data.max_prompt_length: 2048
    data.max_response_length: 4096
    data.rollout_batch_size: 64
    algorithm.adv_estimator: orarl
    algorithm.disable_kl: true
    worker.actor.global_batch_size: ${data.rollout_batch_size}
    worker.actor.clip_ratio_high: 0.2
    worker.actor.model.model_path: Qwen/Qwen3-4B
    worker.actor.optim.lr: 2.0e-06
    worker.actor.optim.weight_decay: 0.0
    worker.rollout.n: 8
    worker.rollout.val_override_config.n: 1
    worker.rollout.val_override_config.temperature: 0.0
    worker.reward.reward_function: examples/reward_function/math.py:compute_score
    trainer.experiment_name: math_orarl
    trainer.logger: [console, file]
    trainer.total_epochs: 1
    trainer.val_freq: 20
    trainer.save_freq: 20
  easyr1/temporal_grounding.yaml:
    data.train_files: ${oc.env:HOME}/data/temporal_easyr1/train.parquet
    data.val_files: ${oc.env:HOME}/data/temporal_easyr1/train.held_out.parquet
    data.video_fps: 2.0
    data.min_pixels: 4096
    data.max_pixels: 100352
    data.max_prompt_length: 10240
    data.max_response_length: 64
    data.rollout_batch_size: 64
    data.val_batch_size: 64
    algorithm.adv_estimator: orarl
    algorithm.disable_kl: true
    worker.actor.global_batch_size: ${data.rollout_batch_size}
    worker.actor.micro_batch_size_per_device_for_update: 1
    worker.actor.clip_ratio_high: 0.2
    worker.actor.model.model_path: Qwen/Qwen2.5-VL-3B-Instruct
    worker.actor.model.freeze_vision_tower: true
    worker.actor.optim.lr: 2.0e-06
    worker.actor.optim.weight_decay: 0.0
    worker.rollout.n: 8
    worker.rollout.top_p: 0.85
    worker.rollout.max_num_batched_tokens: 10304
    worker.rollout.val_override_config.n: 1
    worker.rollout.val_override_config.temperature: 0.0
    worker.reward.reward_function: orarl
    trainer.experiment_name: temporal_grounding_orarl
    trainer.logger: [console, file]
    trainer.total_epochs: 1
    trainer.val_freq: 20
    trainer.save_freq: 20
  gsm8k.yaml:
    defaults: [ppo_trainer, orarl/paper, _self_]
    data.train_files: ${oc.env:HOME}/data/gsm8k/train.parquet
    data.val_files: ${oc.env:HOME}/data/gsm8k/test.parquet
    data.max_prompt_length: 512
    data.max_response_length: 1024
    actor_rollout_ref.model.path: Qwen/Qwen3-4B-Instruct-2507
    actor_rollout_ref.rollout.name: vllm
    actor_rollout_ref.rollout.tensor_model_parallel_size: 1
    actor_rollout_ref.rollout.max_model_len: 8192
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu: 8
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu: 8
    actor_rollout_ref.actor.freeze_vision_tower: false
    trainer.experiment_name: gsm8k_orarl
    trainer.logger: [console]
    trainer.test_freq: 20
    trainer.save_freq: 50
  gsm8k_cpu.yaml:
    defaults: [gsm8k, _self_]
    data.train_batch_size: 4
    data.val_max_samples: 16
    data.max_response_length: 256
    data.seed: 0
    actor_rollout_ref.model.path: HuggingFaceTB/SmolLM2-135M-Instruct
    trainer.experiment_name: gsm8k_orarl_cpu
    trainer.total_training_steps: 3
    trainer.val_before_train: false
    trainer.save_freq: -1
  kuberay/rayjob.yaml:
    apiVersion: ray.io/v1
    kind: RayJob
    metadata.name: orarl-paper
    spec.entrypoint: python -m verl.trainer.main_ppo --config-dir /opt/recipes --config-name paper_multinode
    spec.backoffLimit: 2
    spec.shutdownAfterJobFinishes: true
    spec.rayClusterSpec.headGroupSpec.rayStartParams.num-cpus: '0'
    spec.rayClusterSpec.headGroupSpec.template.spec.containers:
    - name: head
      image: YOUR_IMAGE
      resources:
        limits: {cpu: 8, memory: 32Gi}
      volumeMounts: &id001
      - {name: shared, mountPath: /shared}
    spec.rayClusterSpec.headGroupSpec.template.spec.volumes: &id002
    - name: shared
      persistentVolumeClaim: {claimName: shared}
    spec.rayClusterSpec.workerGroupSpecs:
    - groupName: gpu
      replicas: 4
      minReplicas: 4
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
          - name: worker
            image: YOUR_IMAGE
            resources:
              limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
            volumeMounts: *id001
          volumes: *id002
  math.yaml:
    defaults: [gsm8k, _self_]
    algorithm.orarl.oracle.key: extra_info.solution
    data.train_files: ${oc.env:HOME}/data/math/train.parquet
    data.val_files: ${oc.env:HOME}/data/math/test.parquet
    data.max_prompt_length: 1024
    data.max_response_length: 3072
    data.filter_overlong_prompts: true
    actor_rollout_ref.actor.use_dynamic_bsz: true
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu: 16384
    trainer.experiment_name: math_orarl
  mixtures/seven_tasks.yaml:
    held_out: 512
    max_per_media: 2
    late_spans: trim
    sources:
    - {input: charades/charades_sta_train.txt, layout: charades, media_root: charades/videos, quota: 8000}
    - {input: activitynet/train.json, layout: activitynet, media_root: activitynet/videos, quota: 16032}
    - {input: refcoco/refs(unc).p, layout: refcoco, split: train, media_root: coco/train2014, quota: 20000}
    - {input: got10k/train, layout: got10k, quota: 8000}
    - {input: nextqa/train.csv, layout: nextqa, media_root: nextqa/videos, quota: 7000}
    - {input: stvg/train.jsonl, task: spatial_temporal_grounding, boxes: thousandths, quota: 12000}
    - {input: segmentation/train.jsonl, task: segmentation, boxes: thousandths, quota: 17000}
    - {input: spatial/train.jsonl, task: spatial_intelligence, quota: 12000}
    benchmarks:
    - {input: charades/charades_sta_test.txt, media_root: charades/videos}
    - {input: refcoco/refs(unc).p, split: val, media_root: coco/train2014}
    - {input: vsibench/test.jsonl}
  opd.yaml:
    defaults: [ppo_trainer, orarl/opd, _self_]
    algorithm.adv_estimator: grpo
    algorithm.orarl.teacher.path: Qwen/Qwen3-8B
    data.train_files: ${oc.env:HOME}/data/gsm8k/train.parquet
    data.val_files: ${oc.env:HOME}/data/gsm8k/test.parquet
    data.train_batch_size: 64
    data.max_prompt_length: 512
    data.max_response_length: 1024
    data.apply_chat_template_kwargs.enable_thinking: false
    actor_rollout_ref.model.path: Qwen/Qwen3-1.7B
    actor_rollout_ref.rollout.name: vllm
    actor_rollout_ref.rollout.tensor_model_parallel_size: 1
    actor_rollout_ref.rollout.max_model_len: 8192
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu: 8
    actor_rollout_ref.actor.ppo_mini_batch_size: ${data.train_batch_size}
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu: 8
    actor_rollout_ref.actor.optim.lr: 2e-6
    actor_rollout_ref.actor.optim.weight_decay: 0
    trainer.experiment_name: gsm8k_opd
    trainer.logger: [console]
    trainer.total_epochs: 1
    trainer.test_freq: 20
    trainer.save_freq: 50
  opd_cpu.yaml:
    defaults: [opd, _self_]
    algorithm.orarl.teacher.path: HuggingFaceTB/SmolLM2-360M-Instruct
    data.train_batch_size: 8
    data.max_response_length: 48
    data.seed: 0
    actor_rollout_ref.model.path: HuggingFaceTB/SmolLM2-135M-Instruct
    actor_rollout_ref.rollout.n: 1
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu: 4
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu: 4
    actor_rollout_ref.actor.optim.lr: 2e-5
    actor_rollout_ref.actor.optim.lr_scheduler_type: cosine
    actor_rollout_ref.actor.checkpoint.save_contents: [model, optimizer, extra, hf_model]
    trainer.experiment_name: gsm8k_opd_cpu
    trainer.total_training_steps: 16
    trainer.val_before_train: false
    trainer.test_freq: -1
  orarl_opd.yaml:
    defaults: [gsm8k, orarl/opd, _self_]
    algorithm.orarl.teacher.path: Qwen/Qwen3-30B-A3B-Instruct-2507
    algorithm.orarl.teacher.offload: true
    algorithm.orarl.opd.weight: 0.1
    trainer.experiment_name: gsm8k_orarl_opd
  paper.yaml:
    defaults: [ppo_trainer, orarl/paper, orarl/tasks, _self_]
    data.train_files: ${oc.env:HOME}/data/video/train.parquet
    data.val_files: ${oc.env:HOME}/data/video/val.parquet
    data.max_prompt_length: 16384
    data.max_response_length: 512
    actor_rollout_ref.model.path: Qwen/Qwen3-VL-4B-Instruct
    actor_rollout_ref.rollout.name: vllm
    actor_rollout_ref.rollout.tensor_model_parallel_size: 1
    actor_rollout_ref.rollout.max_model_len: 32768
    actor_rollout_ref.actor.strategy: fsdp2
    actor_rollout_ref.actor.use_dynamic_bsz: true
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu: 33792
    trainer.experiment_name: paper_orarl
    trainer.logger: [console]
    trainer.test_freq: 50
    trainer.save_freq: 50
  paper_multinode.yaml:
    defaults: [paper, _self_]
    data.train_files: /shared/data/video/train.parquet
    data.val_files: /shared/data/video/val.parquet
    actor_rollout_ref.model.path: Qwen/Qwen3-VL-8B-Instruct
    actor_rollout_ref.actor.optim.lr: 1.0e-06
    actor_rollout_ref.actor.fsdp_config.fsdp_size: 8
    trainer.nnodes: 4
    trainer.experiment_name: paper_multinode_orarl
    trainer.default_local_dir: /shared/checkpoints/${trainer.experiment_name}
  self_teaching.yaml:
    defaults: [opd, _self_]
    algorithm.orarl.teacher.path: ${actor_rollout_ref.model.path}
    algorithm.orarl.teacher.template: '{prompt}


      Here is a correct solution:

      {annotation}


      Now solve the problem in your own words, without mentioning that solution.'
    trainer.experiment_name: gsm8k_self_teaching
  seven_tasks.yaml:
    defaults: [paper, _self_]
    data.train_files: ${oc.env:HOME}/data/seven/train.parquet
    data.val_files: ${oc.env:HOME}/data/seven/train.held_out.parquet
    data.filter_overlong_prompts: false
    data.max_prompt_length: 10240
    data.max_response_length: 1280
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu: 23040
    trainer.experiment_name: seven_tasks_orarl
  temporal_grounding.yaml:
    defaults: [paper, _self_]
    data.train_files: ${oc.env:HOME}/data/temporal/train.parquet
    data.val_files: ${oc.env:HOME}/data/temporal/train.held_out.parquet
    data.filter_overlong_prompts: false
    data.max_prompt_length: 10240
    data.max_response_length: 64
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu: 20608
    trainer.experiment_name: temporal_grounding_orarl
