"""The index of the patches to EasyR1. Only a run that `python -m orarl.easyr1` selects gets any of them."""

from dataclasses import replace

from orarl.integrations.patching import Patch

_WORKER = "verl.workers.fsdp_workers:FSDPWorker"

# The launcher and the driver

MAIN = Patch(
    target="verl.trainer.main",
    members=("PPOConfig", "Runner", "RayPPOTrainer", "FSDPWorker", "AutoRewardManager", "create_dataloader"),
    reason="`main` and `Runner.run` name these. `main` refuses keys that its config lacks, and `Runner.run` has no "
    "hook between reading the data and starting the workers.",
    remove_when="Those two functions take them as arguments.",
)
DATASET = Patch(
    target="verl.trainer.data_loader",
    members=("RLHFDataset",),
    reason="A batch does not say which samples it holds, so their annotations could not be found again.",
    remove_when="`create_dataloader` takes the class of the data set.",
)
KNOWN_ESTIMATOR = Patch(
    target="verl.trainer.config:AlgorithmConfig",
    members=("adv_estimator",),
    reason="The trainer's constructor refuses an estimator that it does not know.",
    remove_when="The constructor accepts every registered estimator.",
)
WORKER_CALLS = Patch(
    target="verl.single_controller.ray:RayWorkerGroup",
    members=("compute_log_probs", "compute_ref_log_probs", "generate_sequences", "update_actor"),
    reason="`fit` gives one batch to every stage and to its metrics, but the workers must get only the kept rows.",
    remove_when="Those stages are methods of the trainer.",
)
ONE_ROLLOUT = Patch(
    target="verl.workers.rollout.config:RolloutConfig",
    members=("n",),
    reason="The trainer repeats each prompt this often, and a stage of distillation samples one rollout for each.",
    remove_when="A step can name its own number of rollouts.",
)
ADVANTAGES = Patch(
    target="verl.trainer.ray_trainer",
    members=("compute_advantage",),
    reason="The advantages are planned before the log-prob passes, so this stage only hands them to the metrics.",
    remove_when=WORKER_CALLS.remove_when,
)
FILTER_KEY = Patch(
    target="verl.trainer.config:AlgorithmConfig",
    members=("filter_key",),
    reason="Online filtering has no hook, so it is given a column in which a group that its oracle saves passes.",
    remove_when="Choosing the groups to keep is a method of the trainer.",
)
FILTER_SCORES = replace(FILTER_KEY, target="verl.trainer.ray_trainer:RayPPOTrainer", members=("reward_fn",))
FILE_LOG = Patch(
    target="verl.trainer.ray_trainer",
    members=("Tracker",),
    reason="Its file logger empties the logs before the run knows whether it resumes.",
    remove_when="A resumed run adds to its logs.",
)
BRIEF_CONSOLE = Patch(
    target="verl.utils.logger.logger:ConsoleLogger",
    members=("log",),
    reason="It prints every metric of a step, in over a hundred lines.",
    remove_when="A logger can be registered.",
)
GUARD_REWARD = Patch(
    target="verl.workers.reward:AutoRewardManager",
    members=("reward_fn", "reward_type"),
    reason="One response on which the reward function fails would end the run.",
    remove_when="A response can go without a score.",
)

# The worker

MICRO_BATCH_SIZES = Patch(
    target="verl.workers.actor.config:ActorConfig",
    members=(
        "global_batch_size_per_device",
        "micro_batch_size_per_device_for_update",
        "micro_batch_size_per_device_for_experience",
        "dynamic_batching",
        "ppo_epochs",
    ),
    reason="The actor reads its sizes from its config, and the user's sizes need not divide the kept rows.",
    remove_when="A batch can carry its own sizes.",
)
WHOLE_GROUPS = Patch(
    target="verl.workers.actor.dp_actor",
    members=("prepare_dynamic_batch",),
    reason="It balances rows by their tokens, and a prompt can be shared only within one micro-batch.",
    remove_when="The actor takes the function that makes its micro-batches.",
)
BUILD_TEACHER = Patch(
    target=_WORKER,
    members=("model_config", "ref_fsdp_module", "_use_ref_param_offload"),
    reason="`_build_model_optimizer` reads and writes the reference's members, and we build the teacher with it.",
    remove_when="That method takes a config and returns the model.",
)
WHOLE_TEACHER = Patch(
    target="verl.workers.fsdp_workers",
    members=("AutoModelForCausalLM", "AutoModelForImageTextToText"),
    reason="Their `from_pretrained` fills missing weights with random numbers, which would then teach.",
    remove_when="transformers can refuse such a model.",
)
REFERENCE_ADAPTER = Patch(
    target="peft:PeftModel",  # FSDP's wrapper passes the name on to it.
    members=("disable_adapter",),
    reason="Under LoRA the reference is the actor without its adapter. It must have the imitated one instead.",
    remove_when="The reference can be an adapter of its own.",
)
OWN_BACKWARD = Patch(
    target="verl.workers.actor.dp_actor:DataParallelPPOActor",
    members=("_forward_micro_batch", "_optimizer_step"),
    reason="The loop over micro-batches has no hook for further terms, and steps the optimizer itself.",
    remove_when="The actor takes a loss function.",
)
READ_LOGITS = Patch(
    target="verl.workers.actor.dp_actor:DataParallelPPOActor",
    members=("log_probs_from_logits",),
    reason="The anchor and the guards read the logits, which reach no other function. The teacher makes none.",
    remove_when="The forward pass can return its logits.",
)
MODEL_HOOKS = Patch(
    target="torch.nn:Module",
    members=("forward",),
    reason="The terms read the input of the teacher's last layer, a shared prompt gives the last layer only the "
    "positions that predict responses, and a guard reads the gradient of the embeddings.",
    remove_when="The forward pass can return hidden states, and a micro-batch's own gradient.",
)
