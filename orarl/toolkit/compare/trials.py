"""A trial is one run of a comparison. It has a folder, a command, the fingerprints of its inputs, and an outcome.

A comparison keeps no run whose inputs have since changed.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from orarl.errors import OraRLError
from orarl.samples.media import file_digest
from orarl.samples.sample import FORMAT_KEY, check_format, digest

FORMAT = 2
RECORD, LOG = "run.json", "verl.log"
FIRST_STAGE = "first-stage"  # In format 1, SFT then GRPO was two launches, and the first had this subfolder.
WAITING, RUNNING, FINISHED, FAILED = "waiting", "running", "finished", "failed"
_OUTPUTS = ("trainer", "ray_kwargs", "global_profiler")  # The paths in these sections are not read.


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


def fingerprint_inputs(config: Any) -> dict[str, str]:
    """Return the digest of the settings, which any recipe is a part of, and that of each file or model they name."""
    from omegaconf import OmegaConf

    return {"the recipe": digest(OmegaConf.to_container(config))} | fingerprint_files(_find_texts(config, _OUTPUTS))


def fingerprint_files(texts: Iterable[str]) -> dict[str, str]:
    """Return a digest for each text that names a file, or the folder of a model. Weights are known by size and time."""
    inputs = {}
    for text in texts:
        path = os.path.expanduser(text.removeprefix("file://"))
        if os.path.isfile(path):
            inputs[text] = _hash_file(os.path.abspath(path), os.stat(path).st_mtime_ns)
        elif any(os.path.isfile(os.path.join(path, name)) for name in ("config.json", "adapter_config.json")):
            files = {file.name: file.stat() for file in Path(path).iterdir() if file.is_file()}
            inputs[text] = digest({name: (facts.st_size, facts.st_mtime_ns) for name, facts in files.items()})
    return inputs


def _find_texts(node: Any, without: tuple[str, ...] = ()) -> Iterator[str]:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if isinstance(node, str):
        yield node
    elif OmegaConf.is_config(node):
        for key in node.keys() - set(without) if OmegaConf.is_dict(node) else range(len(node)):
            with contextlib.suppress(OmegaConfBaseException):  # Some values exist only in a launch.
                yield from _find_texts(node[key])


@functools.cache
def _hash_file(path: str, _modified: int) -> str:
    return file_digest(path)[:16]
