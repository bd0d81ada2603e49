"""Saves and restores what the host's checkpoints lack: the stage's own progress, and the imitated reference.

imitation/orarl_stage.json        the latest checkpoint of the stage, until a step has one
imitation/NAME-update-12/         its actor
imitation/NAME-start/             the weights that a failed imitation returns to
imitation/NAME-reference/         the KL reference, for all of the run's checkpoints
imitation/NAME-distilled/         the one that replaces it after a stage of distillation
global_step_5/actor/orarl_stage.json
"""

import contextlib
import json
import logging
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from orarl.errors import OraRLError
from orarl.samples.sample import FORMAT_KEY, check_format
from orarl.training import run_record
from orarl.training.distillation import Distillation
from orarl.training.imitation.evidence import Lookout, Source
from orarl.training.imitation.host import Host
from orarl.training.imitation.schedule import Plateau
from orarl.training.imitation.worker import StageWorker
from orarl.training.run import TrainingRun

logger = logging.getLogger(__name__)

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
    """How far the first stage has come. Every checkpoint holds this record, so that a resume finds its place."""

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


class Checkpoints:
    def __init__(self, run: TrainingRun, host: Host) -> None:
        self._run, self._host, self._folder = run, host, host.facts.folder / FOLDER
        self.record = Record(uuid.uuid4().hex[:8])
        self._has_saved_start = self._has_saved_reference = False

    def resume_step(self, actor: Path) -> None:
        """Continue from the host's checkpoint with this folder of the actor. One without a record is past the stage."""
        share = self._run.settings.imitation.share
        self._adopt(Record.load(actor) or Record(self.record.name, is_finished=not share), actor)
        self.record.is_finished &= share < 1  # SFT alone goes on from any checkpoint.
        folder = actor.parents[1] / FOLDER
        if not (self.record.is_kept and self._host.call(StageWorker.has_reference)):
            return
        if self.record.has_reference:
            self._host.call(StageWorker.load_reference, self._path(self._reference, folder))
            self._has_saved_reference = folder.resolve() == self._folder.resolve()
        else:
            logger.warning("orarl: the KL reference is the model from before the imitation, as this run had none then.")

    @property
    def has_stage(self) -> bool:
        return (self._folder / FILE).exists()

    def resume_stage(self) -> bool:
        """Continue from the stage's own checkpoint, and return whether there is one."""
        if (record := Record.load(self._folder)) is None:
            return False
        logger.info("orarl: resuming from the first stage's checkpoint %s.", self._folder / record.actor)
        self._adopt(record, self._folder / record.actor)
        self._host.load_actor(self._folder / record.actor)
        if record.is_finished:
            self.begin_rl(record.is_kept)
        else:
            self._host.call(StageWorker.load_start, self._path("start"))
            self._has_saved_start = True
        return True

    def begin_rl(self, is_kept: bool) -> None:
        record = self.record
        record.is_finished, record.is_kept, record.progress = True, is_kept, None
        self._has_saved_reference = False
        record.has_reference = self._host.call(StageWorker.begin_rl, is_kept) and is_kept

    def save_stage(self, label: str) -> None:
        """Save the stage as it stands. Its earlier checkpoint stays until this one is whole."""
        if not (self.record.is_finished or self._has_saved_start):
            self._host.call(StageWorker.save_start, self._path("start"))
            self._has_saved_start = True
        earlier, actor = self.record.actor, self._path(label)
        self._host.save_actor(actor)
        self.record.actor = actor.name
        self._save_files(actor, self._folder)
        if earlier not in ("", actor.name):
            shutil.rmtree(self._folder / earlier, ignore_errors=True)

    @contextlib.contextmanager
    def saving_step(self, actor: Path) -> Iterator[None]:
        """The host saves a step in this block. Our files come first, because it ends by marking that as the latest."""
        if self.record.has_reference and not self._has_saved_reference and self._host.call(StageWorker.has_reference):
            self._host.call(StageWorker.save_reference, self._path(self._reference))
            self._has_saved_reference = True
        self._save_files(actor, actor)
        yield
        if self.record.actor:  # No resume reads the stage's own checkpoint any longer.
            (self._folder / FILE).unlink(missing_ok=True)
            for folder in (self._folder / self.record.actor, self._path("start")):
                shutil.rmtree(folder, ignore_errors=True)

    def _adopt(self, record: Record, actor: Path) -> None:
        self.record = record
        self._run.memory.set_aside, self._run.clock.earlier = record.set_aside, record.seconds
        self._run.memory.news = record.news
        self._run.unlogged.update(record.unlogged)
        if missing := [name for name in record.files if not (actor / name).exists()]:
            raise OraRLError(
                f"{actor} lacks {' and '.join(missing)}, which the run saved there, so it would forget what it had "
                f"learnt of its oracles. Restore that or, to resume without it, remove it from `files` in {FILE}."
            )
        self._run.memory.load(actor)

    def _save_files(self, actor: Path, folder: Path) -> None:
        """Save the run's memory and settings beside the `actor`, and then the record in `folder`."""
        record, run = self.record, self._run
        record.files = run.memory.save(actor)
        self._host.facts.record.save(actor / run_record.FILE)
        record.set_aside, record.seconds, record.unlogged = run.memory.set_aside, run.clock.seconds, run.unlogged
        record.news = run.memory.news
        record.save(folder)

    @property
    def _reference(self) -> str:
        """The checkpoints from before the end of distillation keep the reference that they had."""
        return "distilled" if self.record.distillation and self.record.distillation.is_over else "reference"

    def _path(self, kind: str, folder: Path | None = None) -> Path:
        return (folder or self._folder) / f"{self.record.name}-{kind}"
