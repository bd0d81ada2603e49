"""Builds a mixture from flags and YAML. Flags override the file's top level, and a source's keys override both."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from orarl.errors import OraRLError, excerpt, suggest
from orarl.samples.readers import is_on_the_hub, open_text
from orarl.toolkit.prepare.sources import Mixture, Source

_MAX_LENGTH = 1 << 18  # characters
_MAX_VALUES = 100_000  # with each alias counted as all that it stands for
SOURCE_KEYS = [field.name for field in fields(Source)]
MIXTURE_KEYS = [field.name for field in fields(Mixture)]
_PATH_KEYS = ("input", "media_root")
_TEXT_KEYS = (*_PATH_KEYS, *(field.name for field in fields(Source) if field.type == str | None))
_BENCHMARKS_INHERIT = ("media_root", "missing_media")  # The other settings describe the training files.


def _read_yaml(path: Path) -> Any:
    """Read a small YAML file of settings."""
    with open_text(path) as file:
        text = file.read(_MAX_LENGTH + 1)
    if len(text) > _MAX_LENGTH:
        raise OraRLError(f"{path} may have at most {_MAX_LENGTH:,} characters.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        raise OraRLError(f"{place}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise OraRLError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: Any) -> Any:
        """Refuse aliases that multiply without bound, and two equal keys, of which PyYAML would keep the last."""
        nodes, length = [node], 0
        for inner in nodes:  # The list grows as it is read.
            if isinstance(inner, yaml.MappingNode):
                _refuse_equal_keys(inner)
                nodes += [part for pair in inner.value for part in pair]
            elif isinstance(inner, yaml.SequenceNode):
                nodes += inner.value
            else:
                length += len(inner.value)
            if len(nodes) > _MAX_VALUES or length > _MAX_LENGTH:
                limits = f"{_MAX_VALUES:,} values or {_MAX_LENGTH:,} characters"
                raise _error(inner, f"with its aliases written out, the file has over {limits}")
        return super().construct_document(node)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError):  # as for 2024-02-30
            problem = f"{excerpt(node.value, 40)} is no valid {node.tag.rpartition(':')[2]}"
            raise _error(node, f"{problem}. If it is text, put it in quotes") from None


def _refuse_equal_keys(mapping: Any) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise _error(key, f"the key {key.value} is there twice")
            seen.add(key.value)


def _error(node: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def is_mixture_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_mixture(inputs: Sequence[Path], flags: Mapping[str, Any]) -> Mixture:
    """Return the mixture. `flags` holds only the flags that were given, and its `benchmarks` are paths."""
    flags = dict(flags)
    benchmarks = [{"input": path} for path in flags.pop("benchmarks", ())]
    if not any(map(is_mixture_file, inputs)):
        return _build([{"input": path} for path in inputs], benchmarks, flags)
    path, *others = inputs
    if others:
        raise OraRLError("A mixture file lists all the inputs itself, so give no other.")
    content = _read_yaml(path) or {}
    try:
        settings = _read_keys(content, [key for key in (*MIXTURE_KEYS, *SOURCE_KEYS) if key != "input"], path.parent)
        sources = _read_entries("sources", settings.pop("sources", []), path.parent)
        listed = _read_entries("benchmarks", settings.pop("benchmarks", []), path.parent)
        return _build(sources, listed + benchmarks, settings | flags)
    except OraRLError as error:
        raise OraRLError(f"{path}: {error}") from None


def _build(sources: list[dict[str, Any]], benchmarks: list[dict[str, Any]], settings: dict[str, Any]) -> Mixture:
    def build(entries: list[dict[str, Any]], inherited: Sequence[str], what: str) -> Iterator[Source]:
        for number, entry in enumerate(entries, 1):
            try:
                yield Source(**{key: settings[key] for key in inherited if key in settings} | entry)
            except OraRLError as error:
                raise OraRLError(f"{what} {number}: {error}" if len(entries) > 1 else str(error)) from None

    if not sources:
        raise OraRLError("sources must list at least one input.")
    own = {key: settings[key] for key in MIXTURE_KEYS if key in settings}
    training = tuple(build(sources, SOURCE_KEYS, "source"))
    return Mixture(training, tuple(build(benchmarks, _BENCHMARKS_INHERIT, "benchmark")), **own)


def _read_entries(key: str, entries: Any, folder: Path) -> list[dict[str, Any]]:
    if not isinstance(entries, list):
        raise OraRLError(f"{key} must be a list, each entry after a dash.")
    read = [_read_keys({"input": entry} if isinstance(entry, str) else entry, SOURCE_KEYS, folder) for entry in entries]
    for number, entry in enumerate(read, 1):
        if "input" not in entry:
            raise OraRLError(f"entry {number} of {key} has no input.")
    return read


def _read_keys(content: Any, known: Sequence[str], folder: Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise OraRLError(f"{excerpt(content)} must hold keys and their values, such as `{known[0]}: ...`.")
    settings = {}
    for name, value in content.items():
        key = name.lower().replace("-", "_") if isinstance(name, str) else excerpt(name)
        if key not in known:
            raise OraRLError(f"there is no key {name if isinstance(name, str) else key} here. {suggest(key, known)}")
        if value is None:
            continue
        if key in _TEXT_KEYS:
            if isinstance(value, bool | list | dict) or (isinstance(value, int) and abs(value) > 1e100):
                raise OraRLError(f"{key} must be text.")
            path = folder / os.path.expanduser(value := str(value))
            if key in _PATH_KEYS:
                value = Path(value) if is_on_the_hub(Path(value)) and not os.path.exists(path.parent) else path
        elif key == "ignore":
            value = [value] if isinstance(value, str) else value
        elif isinstance(value, str):  # It may be a number in quotes.
            with contextlib.suppress(ValueError):
                value = int(value) if value.isdecimal() else float(value)
        settings[key] = value
    return settings
