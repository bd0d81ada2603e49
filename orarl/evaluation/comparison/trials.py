"""A trial is one run of a comparison. It has a folder, a command, and a record of how it went."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from orarl.data.schema import FORMAT_KEY, check_format
from orarl.errors import OraRLError

FORMAT = 2
RECORD, LOG = "run.json", "verl.log"
FIRST_STAGE = "first-stage"  # In format 1, SFT then GRPO was two launches, and the first had this subfolder.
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
    sft_rate: float | None = None  # that of the first stage, in a run of SFT and then GRPO
    inputs: dict[str, str] = field(default_factory=dict)  # the digests of its settings and its files

    @property
    def name(self) -> str:
        rate = "" if self.rate is None else f"lr-{self.rate!r}/"
        if self.sft_rate is not None:
            rate = f"sft-lr-{self.sft_rate!r}/{rate}"
        seed = f"sweep-seed-{self.seed}" if self.is_sweep else f"seed-{self.seed}"
        return f"{self.method}/{rate}{seed}"

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{RECORD}"
        draft.write_text(json.dumps({FORMAT_KEY: FORMAT, **asdict(self)}, indent=2) + "\n")
        draft.replace(folder / RECORD)

    @classmethod
    def load(cls, folder: Path) -> "Trial | None":
        path = folder / RECORD
        if not path.exists():
            return None
        try:
            fields = json.loads(path.read_bytes())
            check_format(path, fields.pop(FORMAT_KEY), FORMAT)
            if (first := cls.load(folder / FIRST_STAGE)) is not None:
                fields["sft_rate"] = first.rate
            return cls(**fields)
        except OraRLError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise OraRLError(f"{path} is not the record of a run of orarl compare: {error!r}.") from None
