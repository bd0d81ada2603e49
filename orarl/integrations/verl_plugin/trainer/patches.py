"""The index of the patches to verl's trainers. Every `import verl` loads this file, so it imports no trainer."""

import pkgutil
from dataclasses import replace
from typing import Any

from orarl.integrations.patching import Patch
from orarl.integrations.verl_plugin import switch

CHOOSE_V1_TRAINER = Patch(
    target="verl.trainer.ppo.v1.trainer_sync:PPOTrainerSync",
    members=("__new__",),
    reason="An estimator can neither add rows nor drop them, and verl treats any trainer not named `sync` as "
    "asynchronous. Changing only `__new__` leaves the class in place for every other run.",
    remove_when="An estimator can choose its trainer.",
)
CHOOSE_ASYNC_TRAINER = replace(
    CHOOSE_V1_TRAINER, target="verl.trainer.ppo.v1.trainer_colocate_async:PPOTrainerColocateAsync"
)
CHOOSE_LEGACY_TRAINER = replace(CHOOSE_V1_TRAINER, target="verl.trainer.ppo.ray_trainer:RayPPOTrainer")
LEGACY_ADVANTAGES = Patch(
    target="verl.trainer.ppo.ray_trainer",
    members=("compute_advantage",),
    reason="`RayPPOTrainer.fit` calls this function, whereas its other stages are methods that a subclass overrides.",
    remove_when="This stage is a method too.",
)
LEGACY_METRICS = replace(LEGACY_ADVANTAGES, members=("compute_data_metrics",))
LEGACY_LOGGER = Patch(
    target="verl.utils.tracking",
    members=("Tracking",),
    reason="`RayPPOTrainer.fit` keeps its logger in a local variable, and the first stage logs too.",
    remove_when="The logger is an attribute, as in V1.",
)
LEGACY_GROUPS = Patch(
    target="verl.experimental.agent_loop.agent_loop:AgentLoopManager",
    members=("generate_sequences",),
    reason="It gives each worker as many rows, but groups of unlike sizes must each stay whole to share their prompt.",
    remove_when="A prompt can name its own number of rollouts, as in V1.",
)
FILE_LOG = Patch(
    target="verl.utils.tracking",
    members=("FileLogger",),
    reason="It empties its file, so a resume would erase the earlier steps, and that file is not in the run's folder.",
    remove_when="A resumed run adds to its log, whose place is a setting.",
)
BRIEF_CONSOLE = Patch(
    target="verl.utils.logger.aggregate_logger:LocalLogger",
    members=("log",),
    reason="It prints every metric of a step, in a line of thousands of characters.",
    remove_when="A plugin can register a logger.",
)
NO_PROGRESS_BAR = Patch(
    target="verl.trainer.ppo.v1.trainer_base",
    members=("tqdm", "pprint"),
    reason="Under Ray the bar adds a line for each step, and `pprint` repeats the first and the last validation.",
    remove_when="A setting turns them off.",
)
NO_LEGACY_PROGRESS_BAR = replace(NO_PROGRESS_BAR, target="verl.trainer.ppo.ray_trainer")
POLL_OFTEN = Patch(
    target="verl.trainer.ppo.v1.replay_buffer:ReplayBuffer",
    members=("poll_interval",),
    reason="It looks for finished rollouts every 2 s, which idles every step for 1 s on average.",
    remove_when="The interval is a setting.",
)
FILTER_ROLLOUTS = Patch(
    target="verl.trainer.ppo.v1.replay_buffer:ReplayBuffer",
    members=("_terminal_eviction_reasons",),
    reason="It would take the oracle for a rollout when it looks for groups that are alike or have failed. A custom "
    "sampler is no way out, because verl gives that none of the filter's settings.",
    remove_when="A row can be marked as not sampled.",
)


def install() -> None:
    _choose_trainer(CHOOSE_V1_TRAINER, f"{__package__}.v1:V1Trainer")
    _choose_trainer(CHOOSE_ASYNC_TRAINER, f"{__package__}.v1:AsyncTrainer")
    _choose_trainer(CHOOSE_LEGACY_TRAINER, f"{__package__}.legacy:LegacyTrainer")


def _choose_trainer(patch: Patch, ours: str) -> None:
    """Make the patch's target build the class named `ours` in a run that selects the plugin."""

    def new(cls: type, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_stock = f"{cls.__module__}:{cls.__name__}" == patch.target
        if is_stock and config is not None and switch.is_selected(config):
            cls = pkgutil.resolve_name(ours)
        return object.__new__(cls)

    patch.set_on_import(__new__=staticmethod(new))
