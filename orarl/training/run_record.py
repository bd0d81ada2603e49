"""What the commands that come after a run must know of its settings. It lies beside the log and in each checkpoint.

It holds no value that may be a secret, because checkpoints are passed on.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from orarl.config import Settings
from orarl.errors import OraRLError
from orarl.samples.sample import FORMAT_KEY, check_format, digest

FORMAT = 1
METRICS = "metrics.jsonl"  # the file log in a run's folder
FILE, SUFFIX = "orarl_settings.json", ".settings.json"  # in the actor's folder, and beside a log
VALIDATION_SCORE = re.compile(r"val-core/(.*/)?mean@[^/]*|val/reward_score")  # in verl's logs, or in EasyR1's
PRECISIONS = {"float32": ("fp32", "float"), "bfloat16": ("bf16",), "float16": ("fp16", "half")}

# These keys, at any depth of a host's config, may differ between the seeds of one experiment.
_INCIDENTAL = {
    *("seed", "data_loader_seed", "project_name", "experiment_name", "logger", "console", "ray_kwargs", "save_freq"),
    *("default_local_dir", "default_hdfs_dir", "rollout_data_dir", "validation_data_dir", "save_checkpoint_path"),
    *("resume_mode", "resume_from_path", "load_checkpoint_path", "find_last_checkpoint"),
}


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    method: str  # as `name_method` gives it
    experiment: str  # Runs that differ only in their seeds and their folders have the same value.
    log: str | None  # the path of the file log
    model: str  # the model that the run began with
    adapter: dict[str, Any] | None  # the arguments of peft's `LoraConfig`
    # The rest says how the run validated.
    precision: str  # the sampler's, in any spelling of `PRECISIONS`
    max_tokens: int
    template_options: dict[str, Any]
    reward: str | None = None  # the path of the user's reward function
    reward_name: str = "compute_score"
    reward_arguments: tuple[str, ...] = ()  # only their names

    @property
    def dtype(self) -> str | None:
        """Return torch's name for the precision, or None if the sampler chose its own."""
        return next((name for name, others in PRECISIONS.items() if self.precision in (name, *others)), None)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        fields = {FORMAT_KEY: FORMAT, **TypeAdapter(RunRecord).dump_python(self)}
        path.write_bytes(TypeAdapter(dict).dump_json(fields, indent=2) + b"\n")

    @classmethod
    def load(cls, path: Path) -> "RunRecord | None":
        """Return None for a run that the plugin did not train."""
        if not path.exists():
            return None
        try:
            fields = TypeAdapter(dict).validate_json(path.read_bytes())
            check_format(path, fields.pop(FORMAT_KEY, None), FORMAT)
            return TypeAdapter(cls).validate_python(fields)
        except OraRLError:
            raise
        except (OSError, ValueError) as error:
            raise OraRLError(f"{path} is not the record of a run's settings: {error}") from None


def name_method(settings: Settings, estimator: str) -> str:
    """Return a name such as `auto`, `grpo` or `orarl+opd`. It is that of `orarl compare`, where that has one."""
    imitation, objective = settings.imitation, settings.objective
    if imitation.share == 1:
        return "sft"
    if estimator == "orarl":
        estimator = "auto" if imitation.enable else "naive" if settings.method.advantages == "grpo" else estimator
    if objective.opd.first and estimator != "auto":
        estimator = f"opd_{estimator}"
    parts = {
        f"sft_{estimator}" if imitation.share else estimator: objective.opd.task_weight,
        "opd": objective.opd.weight and not objective.opd.first,
        "anchor": objective.anchor.weight,
        "demonstrations": objective.offline.weight or objective.offline.warmup_steps,
    }
    return "+".join(name for name, is_on in parts.items() if is_on)


def identify_experiment(config: Mapping[str, Any]) -> str:
    def essence(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return {str(key): essence(part) for key, part in value.items() if key not in _INCIDENTAL}

    return digest(essence(config))
