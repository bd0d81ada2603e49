"""How far the first stage has come. Every checkpoint holds this record, so that a resume finds its place."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from orarl.data.schema import FORMAT_KEY, check_format
from orarl.errors import OraRLError
from orarl.training.distillation import Distillation
from orarl.training.imitation.evidence import Lookout, Source
from orarl.training.imitation.schedule import Plateau

FORMAT, FILE = 1, "orarl_stage.json"
FOLDER = "imitation"  # This lies beside the host's checkpoints, where their rotation does not reach.


@dataclass
class Progress:
    """The state of an imitation that is under way."""

    samples: int  # in the training data
    sources: dict[str, Source]
    plateau: Plateau = field(default_factory=Plateau)
    lookout: Lookout = field(default_factory=Lookout)
    position: int = 0  # in the stream of oracles
    rows: int = 0
    updates: int = 0
    checked_at: int = 0  # in rows

    @property
    def is_over(self) -> bool:
        return self.plateau.is_reached or self.lookout.gives_up


@dataclass
class Record:
    name: str  # It is unique to a run, so that another run in the same folder cannot replace this one's weights.
    is_finished: bool = False
    is_kept: bool = False  # RL goes on from an imitated model.
    has_reference: bool = False  # That model is the KL reference, and is saved apart.
    seconds: float = 0.0  # of training, in both stages
    set_aside: dict[str, str] = field(default_factory=dict)  # as `OracleMemory` has it
    news: list[str] = field(default_factory=list)  # likewise
    unlogged: dict[str, float] = field(default_factory=dict)  # the metrics that wait for the first step
    files: list[str] = field(default_factory=list)  # those of ours that lie beside the actor
    actor: str = ""  # in a checkpoint of the stage, the folder that holds the actor
    progress: Progress | None = None
    distillation: Distillation | None = None  # None until that stage begins

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{FILE}"
        draft.write_text(json.dumps({FORMAT_KEY: FORMAT, **asdict(self)}) + "\n")
        draft.replace(folder / FILE)

    @classmethod
    def load(cls, folder: Path) -> "Record | None":
        if not (path := folder / FILE).exists():
            return None
        try:
            fields = json.loads(path.read_bytes())
            check_format(path, fields.pop(FORMAT_KEY), FORMAT)
            if (progress := fields["progress"]) is not None:
                progress["sources"] = {name: Source(**source) for name, source in progress["sources"].items()}
                progress |= {"plateau": Plateau(**progress["plateau"]), "lookout": Lookout(**progress["lookout"])}
                fields["progress"] = Progress(**progress)
            if (distillation := fields.get("distillation")) is not None:
                fields["distillation"] = Distillation(**distillation | {"plateau": Plateau(**distillation["plateau"])})
            return cls(**fields)
        except OraRLError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise OraRLError(f"Cannot read {path}: {error!r}. Resume from another checkpoint.") from None
