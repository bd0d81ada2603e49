"""Finds the text that stands for a sample's annotation: in a column, by a template, or from a writer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from orarl.config import ANSWER_SLOT, PREFIX, OracleSettings
from orarl.errors import OraRLError, suggest
from orarl.oracles.bare import is_bare
from orarl.oracles.dialogue import Message, is_one_answer, read_dialogue, write_out, write_transcript
from orarl.samples.sample import CHOSEN_ANSWER, Sample, as_text, ground_truth, lookup, written_answer

DEFAULT_KEY = "extra_info.oracle"
_NO_ANSWER = (
    "its ground truth is a list or a record, and no text in it earns the full score. Put a right response in "
    f"extra_info.oracle, or name its column with ++{PREFIX}.oracle.key"
)


@dataclass(frozen=True)
class OracleText:
    text: str  # empty when there is none
    origin: str  # where it came from, or why there is none
    is_bare: bool = False  # It holds the final answer and no working.
    final: str = ""  # the final answer, where the plugin wrote it
    fix: str = ""  # what to do if the reward function rejects the text
    left_out: str = ""  # why the sample's worked solution is not in the text
    dialogue: Sequence[Message] = field(default=(), compare=False)  # the messages, where `text` only transcribes them


Write = Callable[[Sample], OracleText]
Complete = Callable[[Sample, OracleText, OracleText], OracleText]  # It takes a solution and the sample's bare answer.


def find_oracle_text(
    sample: Sample, settings: OracleSettings, write: Write, complete: Complete | None = None
) -> OracleText:
    """Return the first that exists of the oracle's column, the filled template and what `write` makes of the sample.

    `extra_info.oracle` holds whole responses. A worked solution from any other column goes through `complete`.
    """
    answer = written_answer(sample)
    for key in filter(None, (settings.key, DEFAULT_KEY)):
        dialogue = read_column_dialogue(sample, key)
        if dialogue and not is_one_answer(dialogue):
            return OracleText(write_transcript(dialogue), f"the column {key}", dialogue=dialogue)
        if text := as_text(write_out(dialogue[0]) if dialogue else lookup(sample, key)):
            found = OracleText(text, f"the column {key}", is_bare(text, answer))
            if complete is None or key == DEFAULT_KEY or found.is_bare:
                return found
            bare_answer = write_annotation(sample, settings, write)
            return complete(sample, found, bare_answer) if bare_answer.text else found
    return write_annotation(sample, settings, write)


def find_dialogue(sample: Sample, settings: OracleSettings) -> OracleText:
    """Return the oracle of a sample that runs through an agent loop, which only a list of messages can be."""
    for key in filter(None, (settings.key, DEFAULT_KEY)):
        if dialogue := read_column_dialogue(sample, key):
            text = write_transcript(dialogue)
            only_answers = is_one_answer(dialogue) and is_bare(text, as_text(ground_truth(sample)))
            return OracleText(text, f"the column {key}", only_answers, dialogue=dialogue)
    return OracleText("", "it has no list of messages")


def read_column_dialogue(sample: Sample, key: str) -> list[Message]:
    return read_dialogue(lookup(sample, key), list(sample.get("raw_prompt", ())))


def write_annotation(sample: Sample, settings: OracleSettings, write: Write) -> OracleText:
    if not (answer := written_answer(sample)):
        return OracleText("", _NO_ANSWER if CHOSEN_ANSWER in sample else "reward_model.ground_truth is empty")
    if settings.template is not None:
        # Not str.format: LaTeX and JSON templates are full of braces.
        text = settings.template.replace(ANSWER_SLOT, answer)
        return OracleText(text, "oracle.template", is_bare(answer, answer) or is_bare(text, answer))
    written = write(sample)
    return replace(written, is_bare=written.is_bare or (bool(written.text) and is_bare(written.text, answer)))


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
