"""Reads a small YAML file of settings."""

from pathlib import Path
from typing import Any

import yaml

from orarl.data.readers.text_files import open_text
from orarl.errors import OraRLError, excerpt

MAX_LENGTH = 1 << 18  # characters
MAX_VALUES = 100_000  # with each alias counted as all that it stands for


def read_yaml(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read(MAX_LENGTH + 1)
    if len(text) > MAX_LENGTH:
        raise OraRLError(f"{path} may have at most {MAX_LENGTH:,} characters.")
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
            if len(nodes) > MAX_VALUES or length > MAX_LENGTH:
                limits = f"{MAX_VALUES:,} values or {MAX_LENGTH:,} characters"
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
