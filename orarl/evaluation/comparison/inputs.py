"""Takes the fingerprints of what a run reads, so that a comparison keeps no run whose inputs have since changed."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from orarl.inference.chats import digest

_OUTPUTS = ("trainer", "ray_kwargs", "global_profiler")  # The paths in these sections are not read.
_BLOCK = 1 << 20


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
    hashed = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            hashed.update(block)
    return hashed.hexdigest()[:16]
