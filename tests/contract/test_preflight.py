"""The checks before launch, on verl's real config."""

import pytest
import verl
from omegaconf import OmegaConf

from orarl import OraRLError
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.startup.overrides import adjust_config
from orarl.integrations.verl_plugin.startup.preflight import prepare_launch
from orarl.integrations.verl_plugin.startup.requirements import ALWAYS
from tests.verl_config import verl_config

SELECTED = ("algorithm.adv_estimator=orarl", "actor_rollout_ref.rollout.n=8")
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("trainer.use_v1=false", "++algorithm.orarl.nonsense=1"),
        SELECTED,
        (*SELECTED, "trainer.use_v1=false", "algorithm.use_kl_in_reward=true"),
        (*SELECTED, "trainer.use_v1=false", "model_engine=megatron"),
        (*SELECTED, "actor_rollout_ref.rollout.n=1"),
        (*SELECTED, "++algorithm.filter_groups={enable:true,metric:acc}", "trainer.v1.trainer_mode=colocate_async"),
        (*SELECTED, "reward.reward_model.enable=true", "distillation.enabled=true"),
        (*SELECTED, f"{ROLLOUT}.multi_turn.enable=true", f"{ROLLOUT}.agent.default_agent_loop=tool_agent"),
        ("+orarl=fast", "algorithm.adv_estimator=reinforce_plus_plus"),
    ],
)
def test_a_sound_config_is_left_as_it_is(overrides):
    config = verl_config(*overrides)
    prepare_launch(config)
    assert config == verl_config(*overrides)


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_torchtitan_needs_data_parallelism_beside_any_other(kind):
    titan = "actor_rollout_ref.actor.torchtitan"
    settings = (*SELECTED, "model_engine=torchtitan", f"{titan}.{kind}_parallel_size=2")
    prepare_launch(verl_config(*settings, f"{titan}.data_parallel_shard_size=4"))
    with pytest.raises(OraRLError, match=f"would hang. Set {titan}.data_parallel_shard_size"):
        prepare_launch(verl_config(*settings, "trainer.n_gpus_per_node=2"))


def test_every_unsupported_option_is_a_key_of_verl_and_all_are_named_at_once():
    config = verl_config(*SELECTED)
    for requirement in ALWAYS:
        value = not requirement.value if isinstance(requirement.value, bool) else "other"
        unset_in_yaml = requirement.key.endswith(("agent_loop_manager_class", "parameter_sync_step"))
        OmegaConf.update(config, requirement.key, value, force_add=unset_in_yaml)
    with pytest.raises(OraRLError) as error:
        prepare_launch(config)
    assert len(ALWAYS) == 7  # the expected keys come from this list, so an option that left it would go unnoticed
    assert [line[2:].partition("=")[0] for line in str(error.value).splitlines()[1:]] == [r.key for r in ALWAYS]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.v1.trainer_mode=separate_async", "parts of a step as they arrive.*Set it to colocate_async"),
        ("++algorithm.orarl.keep_positiv=1", r"keep_positiv is not a setting.*keep_positive"),
        ("++algorithm.orarl.rms_min_scale=2", r"algorithm\.orarl\.rms_min_scale must be"),
        ("algorithm.adv_estimator=OraRL", "lower case"),
        ("++algorithm.orarl.advantages=gpro", "Did you mean grpo"),
        ("+orarl=sft ++algorithm.orarl.oracle_boost=1", "oracle_boost has no meaning with advantages=sft"),
        ("+orarl=naive algorithm.norm_adv_by_std_in_grpo=false", r"in_grpo=False is not supported.*Set it to True"),
        ("trainer.use_v1=false skip.rollout.enable=true", r"skip\.rollout\.enable=True"),
        (f"trainer.use_v1=false model_engine=megatron {ACTOR}.megatron.router_replay.mode=R2", "Set it to disabled"),
        (f"algorithm.rollout_correction.bypass_mode=true {ROLLOUT}.calculate_log_probs=false", "log_probs=False"),
        (
            f"{ACTOR}.policy_loss.loss_mode=bypass_mode "
            f"+{ACTOR}.policy_loss.rollout_correction.rollout_is_batch_normalize=true",
            "each micro-batch on its own",
        ),
        ("model_engine=megatron +orarl=paper", "freeze_vision_tower=True is not supported"),
        ("trainer.n_gpus_per_node=3", r"sampler spans 2 GPUs.*= 3\. Lower .*tensor_model_parallel_size"),
        (f"{ACTOR}.ulysses_sequence_parallel_size=3", "actor spans 3 GPUs"),
    ],
)
def test_a_wrong_setting_names_its_fix(override, message):
    with pytest.raises(OraRLError, match=message):
        prepare_launch(verl_config(*SELECTED, *override.split()))


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm data.max_response_length=77", "actor.loss_scale_factor", 77),
        ("+orarl=paper", "actor.fsdp_config.use_orig_params", True),
        (f"trainer.use_v1=false data.train_batch_size=3 {ROLLOUT}.n=4", "rollout.agent.num_workers", 3),
    ],
)
def test_what_the_user_left_open_is_set_and_said_once(overrides, key, value):
    config = verl_config(*SELECTED, *overrides.split())
    [change] = adjust_config(config)
    assert change.startswith(f"actor_rollout_ref.{key}={value}, because")
    assert OmegaConf.select(config.actor_rollout_ref, key) == value
    assert adjust_config(config) == []


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (f"{ACTOR}.policy_loss.loss_mode=kl_cov", "The kl_cov loss picks tokens within a micro-batch"),
        ("model_engine=megatron", "has never run on the engine megatron"),
        ("model_engine=veomni", "has never run on the engine veomni"),
        ("trainer.use_v1=false ++algorithm.filter_groups.enable=true", "RayPPOTrainer filters no groups"),
    ],
)
def test_what_may_surprise_is_pointed_out_at_launch(caplog, overrides, warning):
    caplog.set_level("WARNING", prepare_launch.__module__)  # The doctor, in other tests, turns this logger down.
    prepare_launch(verl_config(*SELECTED, *overrides.split()))
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.v1.trainer_mode=separate_async", "no sampler apart from its ranks"),
        ("trainer.nnodes=2", "trainer.nnodes=1"),
        ("model_engine=megatron", "Remove model_engine"),
    ],
)
def test_the_cpu_preset_refuses_what_it_cannot_run(monkeypatch, override, message):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(OraRLError, match=message):
        prepare_launch(verl_config("+orarl=cpu", override))


def test_the_preset_auto_appended_to_a_grpo_command_is_refused():
    with pytest.raises(OraRLError, match=r"would train without oracles.*Replace it by algorithm\.adv_estimator=orarl"):
        prepare_launch(verl_config("algorithm.adv_estimator=grpo", "+orarl=auto"))


@pytest.mark.parametrize("correction", ["rollout_is=sequence", "rollout_rs=seq_mean_k1"])
def test_a_correction_of_whole_sequences_gets_log_probs_from_before_top_p(correction):
    overrides = *SELECTED, "actor_rollout_ref.rollout.top_p=0.85", f"algorithm.rollout_correction.{correction}"
    adjust_config(config := verl_config(*overrides))
    assert config.actor_rollout_ref.rollout.logprobs_mode == "raw_logprobs"
    with pytest.raises(OraRLError, match=r"top_p=0\.85 is not supported.*Set it to 1\.0"):
        prepare_launch(verl_config(*overrides, "actor_rollout_ref.rollout.temperature=0.7"))


def test_a_checkpoint_of_another_engine_is_refused_at_launch(tmp_path):
    (actor := tmp_path / "global_step_2/actor").joinpath("huggingface").mkdir(parents=True)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")
    (actor / "fsdp_config.json").write_text('{"FSDP_version": 2, "world_size": 8}')
    overrides = *SELECTED, f"trainer.default_local_dir={tmp_path}", "trainer.n_gpus_per_node=8"
    prepare_launch(verl_config(*overrides, "actor_rollout_ref.actor.strategy=fsdp2"))
    with pytest.raises(OraRLError, match=r"global_step_2, which is of fsdp2 on 8 rank.*this run has fsdp on 8"):
        prepare_launch(verl_config(*overrides))


def test_a_rehearsal_has_a_folder_of_its_own():
    assert len({verl_config(f"+orarl={name}").trainer.default_local_dir for name in ("cpu", "rehearsal")}) == 2


def test_settings_without_the_switch_are_pointed_out(caplog):
    prepare_launch(verl_config("algorithm.adv_estimator=grpo", "++algorithm.orarl.prune=false"))
    assert "algorithm.orarl.prune has no effect" in caplog.text


@pytest.mark.parametrize("version", ["0.9.0", "0.9.10", "0.10.0.dev"])
def test_another_verl_stops_our_runs_and_no_others(monkeypatch, version):
    monkeypatch.setattr(verl, "__version__", version)
    prepare_launch(verl_config())
    for overrides in (SELECTED, ["+orarl=cpu"]):
        with pytest.raises(OraRLError, match=rf"verl {version} is installed.*pip install.*{switch.SUPPORTED_VERSION}"):
            prepare_launch(verl_config(*overrides))
