"""The members of EasyR1 that we patch, override, or use although they are private."""

import pytest

from tests.easyr1.no_gpu import vllm_stand_in
from tests.host_contract import EXISTS, assert_complete, assert_defined, source_files

CONTRACT = {
    "peft:PeftModel": {"disable_adapter": ""},
    "torch.distributed.fsdp:FullyShardedDataParallel": {"_handle": EXISTS},
    "torch.nn:Module": {"forward": EXISTS},
    "verl.protocol:DataProto": {"select": "batch_keys=, non_tensor_batch_keys=, meta_info_keys=, deepcopy="},
    "verl.single_controller.ray:RayWorkerGroup": {
        "compute_log_probs": "data",
        "compute_ref_log_probs": "data",
        "generate_sequences": "prompts",
        "update_actor": "data",
    },
    "verl.trainer.config:AlgorithmConfig": {"adv_estimator": EXISTS, "filter_key": EXISTS},
    "verl.trainer.config:PPOConfig": {"deep_post_init": ""},
    "verl.trainer.data_loader": {"RLHFDataset": EXISTS},
    "verl.trainer.main": {
        "AutoRewardManager": EXISTS,
        "FSDPWorker": EXISTS,
        "PPOConfig": EXISTS,
        "RayPPOTrainer": EXISTS,
        "Runner": EXISTS,
        "create_dataloader": "config, tokenizer, processor",
    },
    "verl.trainer.ray_trainer": {"Tracker": EXISTS, "compute_advantage": "data, adv_estimator, gamma=, lam="},
    "verl.trainer.ray_trainer:RayPPOTrainer": {
        "_balance_batch": "batch, metrics, logging_prefix=",
        "_load_checkpoint": "",
        "_make_batch_data": "metrics",
        "_save_checkpoint": "",
        "_validate": "",
        "fit": "",
        "reward_fn": EXISTS,
    },
    "verl.utils.dataset:RLHFDataset": {"_build_messages": "example"},
    "verl.workers.actor.config:ActorConfig": {
        "dynamic_batching": EXISTS,
        "global_batch_size_per_device": EXISTS,
        "micro_batch_size_per_device_for_experience": EXISTS,
        "micro_batch_size_per_device_for_update": EXISTS,
        "ppo_epochs": EXISTS,
    },
    "verl.workers.actor.dp_actor": {"prepare_dynamic_batch": "data, max_token_len"},
    "verl.workers.actor.dp_actor:DataParallelPPOActor": {
        "_forward_micro_batch": "micro_batch, temperature",
        "_optimizer_step": "",
        "log_probs_from_logits": EXISTS,
    },
    "verl.utils.logger.logger:ConsoleLogger": {"log": "data, step"},
    "verl.workers.rollout.config:RolloutConfig": {"n": EXISTS},
    "verl.workers.fsdp_workers": {"AutoModelForCausalLM": EXISTS, "AutoModelForImageTextToText": EXISTS},
    "verl.workers.fsdp_workers:FSDPWorker": {
        "_build_model_optimizer": "model_config, fsdp_config, optim_config, padding_free, role",
        "_build_rollout": "",
        "_cache": EXISTS,
        "_has_ref": EXISTS,
        "_is_lora": EXISTS,
        "_process_multi_modal_inputs": "data",
        "_use_optimizer_offload": EXISTS,
        "_use_param_offload": EXISTS,
        "_use_ref_param_offload": EXISTS,
        "init_model": "",
        "model_config": EXISTS,
        "ref_fsdp_module": EXISTS,
    },
    "verl.workers.reward:AutoRewardManager": {"reward_fn": EXISTS, "reward_type": EXISTS},
}


@pytest.fixture(scope="module", autouse=True)
def importable_workers(needs_easyr1):
    """EasyR1's workers import vLLM, which needs a GPU."""
    vllm_stand_in.install()


@pytest.mark.parametrize("target", CONTRACT)
def test_the_host_has_each_member_with_the_signature_that_we_rely_on(target):
    assert_defined(target, CONTRACT[target])


def test_the_contract_lists_all_that_the_source_relies_on():
    """That includes the members of every patch, so the test above also proves that their targets exist."""
    assert_complete(CONTRACT, source_files(for_easyr1=True))
