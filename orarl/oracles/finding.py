"""Finds the text that stands for a sample's annotation: in a column, by a template, or from a writer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from orarl.config import ANSWER_SLOT, PREFIX, OracleSettings
from orarl.data.samples import Sample, as_text, ground_truth, lookup
from orarl.errors import OraRLError, suggest

_DEFAULT_KEY = "extra_info.oracle"


@dataclass(frozen=True)
class OracleText:
    text: str  # empty when there is none
    origin: str  # where it came from, or why there is none


def find_oracle_text(sample: Sample, settings: OracleSettings, write: Callable[[Sample], OracleText]) -> OracleText:
    """Return the first that exists of the oracle's column, the filled template and what `write` makes of the sample."""
    for key in filter(None, (settings.key, _DEFAULT_KEY)):
        if text := as_text(lookup(sample, key)):
            return OracleText(text, f"the column {key}")
    answer = as_text(ground_truth(sample))
    if not answer:
        return OracleText("", "reward_model.ground_truth is empty")
    if settings.template is not None:
        # Not str.format: LaTeX and JSON templates are full of braces.
        return OracleText(settings.template.replace(ANSWER_SLOT, answer), "oracle.template")
    return write(sample)


def check_oracle_key(layouts: Iterable[Sample], settings: OracleSettings) -> None:
    """Refuse an `oracle.key` that names no column, which would otherwise pass every sample on to the next source.

    `layouts` are samples or schemas of the training data; the column may be in any of them.
    """
    columns = list(dict.fromkeys(name for layout in layouts for name in _column_names(layout)))
    if settings.key is not None and settings.key not in columns:
        nested = [column for column in columns if column.endswith(f".{settings.key}")]
        raise OraRLError(
            f"{PREFIX}.oracle.key={settings.key} is not a column of the training data. "
            f"{suggest(nested[0] if nested else settings.key, columns)}"
        )


def _column_names(sample: Sample) -> list[str]:
    names = list(sample)
    for column, value in sample.items():
        if isinstance(value, Mapping):
            names += [f"{column}.{name}" for name in _column_names(value)]
    return names
