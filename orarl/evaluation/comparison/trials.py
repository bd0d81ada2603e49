"""A trial is one run of a comparison. It has a folder, a command, and a record of how it went."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from orarl.data.schema import FORMAT_KEY, check_format
from orarl.errors import OraRLError

FORMAT = 1
RECORD, LOG, METRICS = "run.json", "verl.log", "metrics.jsonl"
FIRST_STAGE = "first-stage"  # In this subfolder, a first stage has its own record, logs and checkpoint.
WAITING, RUNNING, FINISHED, FAILED = "waiting", "running", "finished", "failed"


@dataclass
class Trial:
    method: str
    seed: int
    rate: float | None  # None keeps the learning rate of the user's command.
    is_sweep: bool  # A sweep's trial helps to choose the rate, and counts in no result.
    arguments: list[str]  # without the paths of its own folder, which may move
    status: str = WAITING
    error: str = ""
    job: str = ""  # its id on a Ray cluster
    first_stage: "Trial | None" = None  # the launch whose model this one goes on to train

    @property
    def name(self) -> str:
        rate = "" if self.rate is None else f"lr-{self.rate!r}/"
        if self.first_stage is not None and self.first_stage.rate is not None:
            rate = f"{self.first_stage.method}-lr-{self.first_stage.rate!r}/{rate}"
        seed = f"sweep-seed-{self.seed}" if self.is_sweep else f"seed-{self.seed}"
        return f"{self.method}/{rate}{seed}"

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        fields = asdict(self)
        del fields["first_stage"]
        draft = folder / f".{RECORD}"
        draft.write_text(json.dumps({FORMAT_KEY: FORMAT, **fields}, indent=2) + "\n")
        draft.replace(folder / RECORD)

    @classmethod
    def load(cls, folder: Path) -> "Trial | None":
        path = folder / RECORD
        if not path.exists():
            return None
        try:
            fields = json.loads(path.read_bytes())
            check_format(path, fields.pop(FORMAT_KEY), FORMAT)
            return cls(**fields, first_stage=cls.load(folder / FIRST_STAGE))
        except OraRLError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise OraRLError(f"{path} is not the record of a run of orarl compare: {error!r}.") from None
