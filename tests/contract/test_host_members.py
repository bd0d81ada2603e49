"""The members of verl and its libraries that we patch, override, or use although they are private."""

import pytest

from tests.host_contract import EXISTS, assert_complete, assert_defined, describe, find_patches, source_files

FILES = source_files(for_easyr1=False)
CONTRACT = {
    "qwen_vl_utils.vision_process": {
        "FORCE_QWENVL_VIDEO_READER": EXISTS,
        "VIDEO_READER_BACKENDS": EXISTS,
        "fetch_video": "ele, image_patch_size=, return_video_sample_fps=, return_video_metadata=",
    },
    "ray": {"init": EXISTS},
    "torch.distributed.fsdp": {"CPUOffload": EXISTS},
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState": {"_lazy_init": ""},
    "torch.distributed.fsdp:FSDPModule": {"_get_fsdp_state": ""},
    "torch.distributed.fsdp:FullyShardedDataParallel": {"_handle": EXISTS},
    "torch.distributed.fsdp._flat_param:FlatParameter": {"_local_shard": EXISTS},
    "torch.distributed.fsdp._init_utils": {"_check_module_states_for_sync_module_states": "module_states"},
    "torch.nn:Module": {"forward": EXISTS},
    "torch:ops.aten": {
        "_flash_attention_backward": "grad_out, query, key, value, out, logsumexp, cum_seq_q, cum_seq_k, max_q, "
        "max_k, dropout_p, is_causal, rng_state, unused, scale=, window_size_left=, "
        "window_size_right=",
        "_flash_attention_forward": "query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, "
        "return_debug_mask, scale=, window_size_left=, window_size_right=, seqused_k=, "
        "alibi_slopes=",
        "_scaled_dot_product_flash_attention_for_cpu": "query, key, value, dropout_p=, is_causal=, attn_mask=, scale=",
        "_scaled_dot_product_flash_attention_for_cpu_backward": "grad_out, query, key, value, out, logsumexp, "
        "dropout_p, is_causal, attn_mask=, scale=",
    },
    "transformers.configuration_utils:PreTrainedConfig": {"_attn_implementation": EXISTS},
    "transformers.modeling_flash_attention_utils": {
        "_lazy_imports": "implementation, attention_wrapper=, allow_all_kernels=",
        "_pad_input": "hidden_states, indices, batch, seqlen",
        "_unpad_input": "hidden_states, attention_mask, unused_mask=",
    },
    "transformers.modeling_utils:PreTrainedModel": {
        "_check_and_adjust_attn_implementation": "attn_implementation, is_init_check=, allow_all_kernels=",
        "_supports_flash_attn": EXISTS,
    },
    "transformers.models.qwen3_5.modeling_qwen3_5:Qwen3_5GatedDeltaNet": {"chunk_gated_delta_rule": EXISTS},
    "verl.experimental.agent_loop.agent_loop": {"_agent_loop_registry": EXISTS},
    "verl.experimental.agent_loop.agent_loop:AgentLoopBase": {
        "_assert_mm_supported": "has_multi_modal",
        "ct_build_initial_tokens": "async messages, tools=, images=, videos=, audios=, mm_inputs_out=",
        "process_multi_modal_info": "async messages",
    },
    "verl.experimental.agent_loop.agent_loop:AgentLoopManager": {
        "_performance_metrics": "metrics, output",
        "generate_sequences": "async prompts",
    },
    "verl.experimental.agent_loop.agent_loop:AgentLoopWorker": {
        "__init__": "config, llm_client, teacher_client=, reward_loop_worker_handles=",
        "_compute_multi_modal_inputs": "output, input_ids",
        "_compute_score": "async outputs, kwargs",
        "_postprocess": "inputs, input_non_tensor_batch=, validate=",
        "_run_agent_loop": "async sampling_params, trajectory, *, agent_name, trace=, **kwargs",
    },
    "verl.models.transformers.glm4v": {
        "_flash_supports_deterministic": EXISTS,
        "_flash_supports_window_size": EXISTS,
        "_flash_use_top_left_mask": EXISTS,
        "fa_peft_integration_check": EXISTS,
        "flash_attn_varlen_func": EXISTS,
    },
    "verl.models.transformers.qwen2_vl": {
        "_flash_supports_deterministic": EXISTS,
        "_flash_supports_window_size": EXISTS,
        "_flash_use_top_left_mask": EXISTS,
        "fa_peft_integration_check": EXISTS,
        "flash_attn_varlen_func": EXISTS,
    },
    "verl.plugin.platform.platform_base:PlatformBase": {"is_platform_available": "use_smi_check="},
    "verl.single_controller.base.worker:Worker": {"_query_dispatch_info": "mesh_name"},
    "verl.tools.function_tool": {"FUNCTION_TOOL_REGISTRY": EXISTS},
    "verl.trainer.ppo.ray_trainer": {
        "compute_advantage": "data, adv_estimator, gamma=, lam=, num_repeat=, norm_adv_by_std_in_grpo=, config=",
        "compute_data_metrics": "batch, use_critic=",
        "pprint": EXISTS,
        "tqdm": EXISTS,
    },
    "verl.trainer.ppo.ray_trainer:RayPPOTrainer": {
        "_balance_batch": "batch, metrics, logging_prefix=, keep_minibatch=",
        "_compute_old_log_prob": "batch",
        "_compute_ref_log_prob": "batch",
        "_compute_reward_colocate": "batch",
        "_get_gen_batch": "batch",
        "_load_checkpoint": "",
        "_save_checkpoint": "",
        "_log_rollout_data": "batch, reward_extra_infos_dict, timing_raw, rollout_data_dir",
        "_shutdown_dump_executor": "",
        "_update_actor": "batch",
        "_validate": "merged=",
        "fit": "",
    },
    "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer": {
        "__init__": "trainer_mode, trainer_config, max_off_policy_threshold, max_off_policy_strategy, sampler_kwargs, "
        "poll_interval=, refill_fn=, filter_groups_metric=, train_batch_size=, gen_batch_size=, "
        "max_inflight_gen_batches=, sync_refill_failed_groups=",
        "_dapo_classification_cache": EXISTS,
        "_terminal_eviction_reasons": "global_steps, partition_id",
        "poll_interval": EXISTS,
    },
    "verl.trainer.ppo.v1.trainer_base:PPOTrainer": {
        "_balance_batch": "batch, metrics, logging_prefix=, keep_minibatch=",
        "_compute_advantage": "batch, metrics",
        "_compute_old_log_prob": "batch, metrics",
        "_compute_ref_log_prob": "batch, metrics",
        "_init_dataloader": "",
        "_init_resource_pool_mgr": "",
        "_load_checkpoint": "",
        "_save_checkpoint": "",
        "_reissue_inflight_prompts": "partition_id=",
        "_step_once": "metrics, timing_raw, sample_batch_size",
        "_submit_batch_to_rollout": "batch",
        "_update_actor": "batch, metrics",
        "_compute_metrics": "batch, metrics, timing_raw, global_steps, epoch",
        "_next_train_batch": "num_prompts=",
        "_validate": "",
        "fit": "agent_loop_manager",
        "on_train_begin": "",
    },
    "verl.trainer.ppo.v1.trainer_colocate_async:PPOTrainerColocateAsync": {"on_train_begin": ""},
    "verl.utils.activation_offload": {
        "get_activation_offload_context": "num_layers=, model_layers=, tensor_need_offloading_checker="
    },
    "verl.utils.activation_offload:AsyncDoubleBufferGroupOffloadHandler": {
        "group_offload_mapping": EXISTS,
        "offloaded_group_count": EXISTS,
        "tensor_tag_to_buf": EXISTS,
    },
    "verl.utils.activation_offload:SynchronizedGroupOffloadHandler": {"offload": "src_tensor, pin_memory="},
    "verl.utils.config": {"validate_config": "config, use_reference_policy, use_critic"},
    "verl.utils.distributed": {"initialize_global_process_group_ray": "timeout_second=, backend="},
    "verl.utils.fsdp_utils": {"_select_fsdp2_wrap_targets": "model, fsdp_transformer_layer_cls_to_wrap"},
    "verl.trainer.ppo.v1.trainer_base": {"pprint": EXISTS, "tqdm": EXISTS},
    "verl.utils.logger.aggregate_logger:LocalLogger": {"log": "data, step"},
    "verl.utils.model": {"load_valuehead_model": "local_path, torch_dtype, model_config, trust_remote_code"},
    "verl.utils.tracking": {"FileLogger": EXISTS, "Tracking": EXISTS},
    "verl.utils.ulysses": {"all_to_all_tensor": "local_input, scatter_dim, gather_dim, group=, async_op="},
    "verl.workers.config:FSDPEngineConfig": {"forward_only": EXISTS},
    "verl.workers.engine.base:BaseEngine": {"optimizer_step": ""},
    "verl.workers.engine.fsdp.transformer_impl": {
        "CPUOffloadPolicy": EXISTS,
        "apply_monkey_patch": "model, ulysses_sp_size=, use_remove_padding=, use_fused_kernels=, "
        "fused_kernels_backend=, use_prefix_grouper=, use_tiled_mlp=, tiled_mlp_shards=",
        "load_fsdp_model_to_gpu": "model",
        "offload_fsdp_model_to_cpu": "model, empty_cache=",
        "prepare_micro_batches": "data, dp_group=, num_batches_divided_by=, same_micro_num_in_dp=, "
        "min_num_micro_batch=, use_dynamic_bsz_balance=",
        "unfuse_moe_params": "weights, model_type=",
    },
    "verl.workers.engine.fsdp.transformer_impl:FSDPEngine": {"_build_fsdp_module": "module", "initialize": ""},
    "verl.workers.engine.fsdp.transformer_impl:FSDPEngineWithLMHead": {
        "_autocast_dtype": EXISTS,
        "_build_fsdp_module": "module",
        "_build_model_optimizer": "",
        "_build_module": "",
        "_gather_and_unpad_packed": "tensor, pad_size",
        "disable_adapter": "",
        "forward_backward_batch": "data, loss_function, forward_only=",
        "forward_step": "micro_batch, loss_function, forward_only",
        "prepare_model_inputs": "micro_batch",
        "prepare_model_outputs": "output, output_args, micro_batch, logits_processor_func",
        "use_remove_padding": EXISTS,
    },
    "verl.workers.engine_workers:ActorRolloutRefWorker": {"init_model": ""},
    "verl.workers.engine_workers:TrainingWorker": {
        "_postprocess_output": "output, *, global_token_num, delta_time, forward_only, images_seqlens",
        "infer_batch": "data",
        "loss_fn": EXISTS,
        "set_loss_fn": "loss_fn",
        "train_batch": "data",
        "train_mini_batch": "data",
    },
    "verl.workers.rollout.base": {"_ROLLOUT_REGISTRY": EXISTS},
    "verl.workers.rollout.llm_server:LLMServerClient": {"_acquire_server": "async request_id, **extra"},
    "verl.workers.rollout.vllm_rollout.vllm_async_server": {
        "extract_prompt_logprobs": "output, num_prompt_logprobs, result_dict"
    },
    "verl.workers.rollout.replica:RolloutReplica": {
        "_server_address": EXISTS,
        "_server_handle": EXISTS,
        "abort_all_requests": "async reject_request=",
        "init_colocated": "async resource_pool",
        "resume_generation": "async ",
    },
}


@pytest.mark.parametrize("target", CONTRACT)
def test_the_host_has_each_member_with_the_signature_that_we_rely_on(target):
    assert_defined(target, CONTRACT[target])


def test_the_contract_lists_all_that_the_source_relies_on():
    assert_complete(CONTRACT, FILES)


@pytest.mark.parametrize("patch", find_patches(FILES), ids=lambda patch: patch.members[0])
def test_each_patch_s_target_exists(patch):
    for name in patch.members:
        if name == "__new__":  # Ours calls `object.__new__`, so it would skip one that the host's class had.
            with pytest.raises(KeyError):
                describe(patch.target, name)
        else:
            assert name in CONTRACT[patch.target]
            assert_defined(patch.target, {name: EXISTS})


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("verl.trainer.ppo.ray_trainer:RayPPOTrainer", "_validate"),  # overridden
        ("verl.workers.rollout.replica:RolloutReplica", "_server_handle"),  # set by a subclass
        ("verl.utils.fsdp_utils", "_select_fsdp2_wrap_targets"),  # patched
        ("transformers.modeling_flash_attention_utils", "_pad_input"),  # imported
        ("transformers.configuration_utils:PreTrainedConfig", "_attn_implementation"),  # read
    ],
)
def test_a_contract_that_lacks_a_member_is_incomplete(target, name):
    others = {key: value for key, value in CONTRACT[target].items() if key != name}
    with pytest.raises(AssertionError, match=name):
        assert_complete(CONTRACT | {target: others}, FILES)
