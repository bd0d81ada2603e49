"""verl's file log, which a resumed run continues."""

import os
from pathlib import Path

from omegaconf import DictConfig
from verl.utils.tracking import FileLogger


class ContinuedFileLogger(FileLogger):
    """Adds to the file. Our trainer cuts it back, once it knows where the run begins."""

    def __init__(self, project_name: str, experiment_name: str) -> None:
        path = _locate(project_name, experiment_name)
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"Creating file logger at {path.absolute()}")
        self.project_name, self.experiment_name, self.filepath = project_name, experiment_name, str(path)
        self.fp = path.open("ab", buffering=0)


def find_file_log(trainer: DictConfig) -> Path | None:
    return _locate(trainer.project_name, trainer.experiment_name) if "file" in trainer.logger else None


def _locate(project: str, experiment: str) -> Path:
    root = Path(os.environ.get("VERL_FILE_LOGGER_ROOT", ".")).expanduser()
    return Path(os.environ.get("VERL_FILE_LOGGER_PATH", root / str(project) / f"{experiment}.jsonl"))
