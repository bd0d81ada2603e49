"""Builds the prompt that the teacher reads in place of the student's, which shows it the annotation."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orarl.config import PREFIX
from orarl.config.objective import ANNOTATION_SLOT, PROMPT_SLOT
from orarl.data.samples import Sample, describe, message_text
from orarl.errors import OraRLError
from orarl.models.chat_media import has_media
from orarl.models.turns import encode_prompt
from orarl.oracles.finding import OracleText

logger = logging.getLogger(__name__)


@dataclass
class TeacherPrompts:
    template: str | None
    tokenizer: Any  # the student's
    template_options: Mapping[str, Any]
    max_tokens: float  # what the teacher's context leaves for a prompt
    reads_media: bool
    _named: set[str] = field(default_factory=set)  # the samples that a warning has named

    def build(self, sample: Sample, annotation: OracleText) -> list[int] | None:
        """Return the tokens of the teacher's prompt, or None if the teacher reads the student's prompt.

        The template `{prompt} Hint: {annotation}` turns the last user message `2 + 2?` into `2 + 2? Hint: 4`.
        """
        name = describe(sample)
        messages = list(sample["raw_prompt"])
        if has_media(messages):
            if not self.reads_media:
                raise OraRLError(
                    f"[{name}] has an image, video or audio, but the teacher reads only text, or its processor "
                    "prepares media differently from the student's."
                )
            if self.template is not None:
                raise OraRLError(f"[{name}] has an image, video or audio, but {PREFIX}.teacher.template is text only.")
        if self.template is None:
            return None
        if not annotation.text:
            if name not in self._named:
                self._named.add(name)
                logger.warning("orarl: [%s] has no annotation to show the teacher: %s.", name, annotation.origin)
            return None

        last = max((number for number, message in enumerate(messages) if message["role"] == "user"), default=-1)
        slots = {PROMPT_SLOT: message_text(messages[last]), ANNOTATION_SLOT: annotation.text}
        # Both slots are filled at once, so that a slot's name inside the user's text is left as it is.
        content = re.sub("|".join(map(re.escape, slots)), lambda slot: slots[slot[0]], self.template)
        messages[last] = {**messages[last], "content": content}
        token_ids = encode_prompt(self.tokenizer, messages, self.template_options, f"[{name}]")
        if len(token_ids) > self.max_tokens:
            raise OraRLError(
                f"[{name}] takes {len(token_ids)} tokens with its annotation, but the teacher's context leaves "
                f"{self.max_tokens} beside data.max_response_length. Shorten either."
            )
        return token_ids
