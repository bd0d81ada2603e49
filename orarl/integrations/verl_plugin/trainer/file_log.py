"""verl's file log, which a resumed run continues, and the record of the settings that goes with it."""

import os
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.utils.tracking import FileLogger

from orarl.config import Settings
from orarl.integrations.verl_plugin.startup.overrides import describe_adapter
from orarl.training.run_record import METRICS, RunRecord, identify_experiment, name_method


class ContinuedFileLogger(FileLogger):
    """Adds to the file. Our trainer cuts it back, once it knows where the run begins."""

    def __init__(self, path: Path, project_name: str, experiment_name: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.project_name, self.experiment_name, self.filepath = project_name, experiment_name, str(path)
        self.fp = path.open("ab", buffering=0)


def place_file_log(trainer: DictConfig, is_brief: bool) -> Path | None:
    """Return the log's path. A run with a brief console always has a file log, which by default is in its folder."""
    loggers = [trainer.logger] if isinstance(trainer.logger, str) else list(trainer.logger)
    if "file" not in loggers:
        if not is_brief:
            return None
        OmegaConf.update(trainer, "logger", [*loggers, "file"], merge=False)
    root = os.environ.get("VERL_FILE_LOGGER_ROOT")
    usual = Path(root or ".", str(trainer.project_name), f"{trainer.experiment_name}.jsonl").expanduser()
    default = Path(trainer.default_local_dir, METRICS) if is_brief and root is None else usual
    return Path(os.environ.get("VERL_FILE_LOGGER_PATH", default)).absolute()


def make_record(config: DictConfig, settings: Settings, log: Path | None) -> RunRecord:
    values: Any = OmegaConf.to_container(config, resolve=True)
    roles, reward = config.actor_rollout_ref, config.reward.custom_reward_function
    return RunRecord(
        method=name_method(settings, config.algorithm.adv_estimator),
        experiment=identify_experiment(values),
        log=None if log is None else str(log),
        model=_absolute(roles.model.path),
        adapter=describe_adapter(roles.model),
        precision=roles.rollout.dtype,
        max_tokens=roles.rollout.response_length,
        template_options=values["data"]["apply_chat_template_kwargs"],
        reward=reward.path and _absolute(reward.path.removeprefix("file://")),
        reward_name=reward.name,
        reward_arguments=tuple(reward.get("reward_kwargs") or ()),
    )


def _absolute(name: str) -> str:
    return os.path.abspath(name) if os.path.exists(name) else name
