"""Builds the prompt that the teacher reads in place of the student's: in its own tokens, or with the annotation."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from orarl.config import PREFIX
from orarl.config.objective import ANNOTATION_SLOT, PROMPT_SLOT
from orarl.errors import OraRLError
from orarl.models.media import has_media
from orarl.models.passes.packing import TokenRow
from orarl.models.turns import encode_prompt, render_prompt
from orarl.oracles.finding import OracleText
from orarl.samples.sample import Sample, describe, message_text
from orarl.teachers.served import ServedTeachers
from orarl.teachers.translation import Translator

logger = logging.getLogger(__name__)


class TeacherPrompt(NamedTuple):
    """The teacher's whole prompt or, where the student's has media, only the ending that differs from that."""

    token_ids: list[int]
    replaced: list[int] | None = None  # the ending of the student's prompt that `token_ids` replace
    has_annotation: bool = True

    def rewrite(self, row: TokenRow, name: str) -> TokenRow:
        """Return the student's row as the teacher reads it. Its media and their positions stay as they are."""
        own = torch.tensor(self.token_ids)
        if self.replaced is None:
            return TokenRow(own, row.response)
        kept = len(row.prompt) - len(self.replaced)
        if row.prompt[kept:].tolist() != self.replaced:
            raise OraRLError(
                f"{name}: its prompt does not end as the chat template writes it, so the teacher's cannot be made "
                "from it. If the prompt was truncated, raise data.max_prompt_length."
            )
        positions = row.positions
        if positions is not None:  # After the last image or video, every axis counts the tokens.
            later = positions[..., kept, None] + torch.arange(len(own) + len(row.response), device=positions.device)
            positions = torch.cat([positions[..., :kept], later], -1)
        return TokenRow(torch.cat([row.prompt[:kept], own.to(row.prompt)]), row.response, positions, row.media)


@dataclass
class TeacherPrompts:
    template: str | None
    tokenizer: Any  # the student's
    template_options: Mapping[str, Any]
    max_tokens: float  # what the teacher's context leaves for a prompt
    reads_media: bool
    student_tokens: int = 0  # the most that the student's prompt can have
    served: ServedTeachers | None = None
    has_local: bool = True  # whether a teacher on the training ranks reads the rows that no server does
    translator: Translator | None = None  # that teacher's, if it has another tokenizer
    _named: set[str] = field(default_factory=set)  # the samples that a warning has named

    def is_served(self, source: str) -> bool:
        """Return whether a server teaches this data source. Raise if no teacher does."""
        if self.served is None or self.served.find(source) is not None:
            return self.served is not None
        if not self.has_local:
            raise OraRLError(
                f"{PREFIX}.teacher.by_source has no teacher for the data source {source}, only for "
                f"{', '.join(map(str, self.served.by_source))}. Add one, or set {PREFIX}.teacher.server for all others."
            )
        return False

    def build(self, sample: Sample, annotation: OracleText, is_one_turn: bool = True) -> TeacherPrompt | None:
        """Return the teacher's prompt, or None if the teacher reads the student's.

        The template `{prompt} Hint: {annotation}` turns the last user message `2 + 2?` into `2 + 2? Hint: 4`. If that
        message has images or video, `{prompt}` is its text after the last of them, and the rest stays in its place.
        """
        name = describe(sample)
        has_any_media = has_media(sample["raw_prompt"])
        source = str(sample.get("data_source"))
        served = self.served.find(source) if self.served and self.is_served(source) else None
        if served and has_any_media:
            raise OraRLError(f"[{name}] has an image, video or audio, but a teacher at a server reads only text.")
        if has_any_media and not self.reads_media:
            raise OraRLError(
                f"[{name}] has an image, video or audio, but the teacher reads only text, has another tokenizer, or "
                "prepares media differently from the student's processor."
            )
        is_shown = self.template is not None and bool(annotation.text)
        if self.template is not None and not is_shown and name not in self._named:
            self._named.add(name)
            logger.warning("orarl: [%s] has no annotation to show the teacher: %s.", name, annotation.origin)
        translator = served.translator if served else self.translator
        # An agent loop may add its tools to the prompt, so there the teacher reads the text of the student's.
        has_own = translator is not None and translator.has_template and is_one_turn
        if not (is_shown or has_own):
            return None

        messages = list(sample["raw_prompt"])
        last = max((number for number, message in enumerate(messages) if message["role"] == "user"), default=-1)
        if not has_any_media:
            if is_shown:
                messages[last] = {**messages[last], "content": self._fill(message_text(messages[last]), annotation)}
            prompt = TeacherPrompt(self._encode(messages, translator, f"[{name}]"), has_annotation=is_shown)
            length = len(prompt.token_ids)
        else:
            prompt = self._change_the_ending(messages, last, annotation, f"[{name}]")
            length = self.student_tokens + len(prompt.token_ids) - len(prompt.replaced or ())
        if length > self.max_tokens:
            raise OraRLError(
                f"[{name}] takes {'up to ' * has_any_media}{length} tokens for the teacher, but its "
                f"context leaves {self.max_tokens} beside data.max_response_length. Shorten either."
            )
        return prompt

    def _encode(self, messages: list[Any], translator: Translator | None, name: str) -> list[int]:
        if translator is None:
            return encode_prompt(self.tokenizer, messages, self.template_options, name)
        if translator.has_template:
            return translator.encode_prompt(messages, name)
        return translator.encode(render_prompt(self.tokenizer, messages, self.template_options, name))

    def _fill(self, question: str, annotation: OracleText) -> str:
        """Fill both slots at once, so that a slot's name inside the user's text is left as it is."""
        slots = {PROMPT_SLOT: question, ANNOTATION_SLOT: annotation.text}
        return re.sub("|".join(map(re.escape, slots)), lambda slot: slots[slot[0]], str(self.template))

    def _change_the_ending(self, messages: list[Any], last: int, annotation: OracleText, name: str) -> TeacherPrompt:
        """Compare both prompts with a special token in the place of each image or video, so that none is decoded."""
        if has_media(messages[last:][1:]):
            raise OraRLError(f"{name} has media after its last user message, which {PREFIX}.teacher.template replaces.")
        stand_in = {"type": "text", "text": self.tokenizer.eos_token}

        def without_media(content: Any) -> Any:
            is_text = isinstance(content, str)
            return content if is_text else [p if p.get("type", "text") == "text" else stand_in for p in content or ()]

        chat = [{**message, "content": without_media(message["content"])} for message in messages]
        students = encode_prompt(self.tokenizer, chat, self.template_options, name)
        parts = chat[last]["content"]
        if isinstance(parts, str):
            chat[last]["content"] = self._fill(parts, annotation)
        else:
            kept = max((place for place, part in enumerate(parts, 1) if part is stand_in), default=0)
            question = "".join(part["text"] for part in parts[kept:])
            chat[last]["content"] = [*parts[:kept], {"type": "text", "text": self._fill(question, annotation)}]
        teachers = encode_prompt(self.tokenizer, chat, self.template_options, name)
        most = min(len(students), len(teachers)) - 1
        shared = next((place for place in range(most) if students[place] != teachers[place]), most)
        return TeacherPrompt(teachers[shared:], students[shared:])
