"""Finds the form of the response to each prompt, whose own text may open a think block or turn thinking off."""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from orarl.data.samples import Sample, message_text, read_messages
from orarl.errors import OraRLError
from orarl.models.response_form import ResponseForm, ThinkBlock, read_response_form
from orarl.models.turns import TurnEnd, has_template, render_prompt
from orarl.tasks.formats import THINK

_SOFT_SWITCH = re.compile(r"(?<![<\w])/(no_)?think\b")  # Qwen3 obeys the last of these, though its template does not.


class PromptForms:
    def __init__(
        self, tokenizer: Any = None, template_options: Mapping[str, Any] | None = None, turn_end: TurnEnd | None = None
    ) -> None:
        """Without a tokenizer, no response has a place for reasoning."""
        self.tokenizer, self._options = tokenizer, template_options or {}
        self.usual = ResponseForm() if turn_end is None else read_response_form(tokenizer, self._options, turn_end)
        self._of_turns = functools.lru_cache(1)(self._read)  # Writing one oracle asks several times.

    def of(self, sample: Sample) -> ResponseForm:
        if self.tokenizer is None or not has_template(self.tokenizer, self._options):
            return self.usual
        return self._of_turns(tuple((message["role"], message_text(message)) for message in read_messages(sample)))

    def _read(self, turns: tuple[tuple[str, str], ...]) -> ResponseForm:
        usual, messages = self.usual, [{"role": role, "content": text} for role, text in turns]
        try:
            block = ThinkBlock.after(render_prompt(self.tokenizer, messages, self._options, ""))
        except OraRLError:  # The template needs more of the messages than their text, such as their tool calls.
            return usual
        if block is ThinkBlock.OPEN and usual.block is not block:
            return ResponseForm(block, closing=usual.closing, lead=usual.closing.lstrip())
        if block is not usual.block:
            return ResponseForm(block)
        switches = _SOFT_SWITCH.findall("\n".join(text for role, text in turns if role != "assistant"))
        if usual.has_switch and THINK in usual.opening and switches[-1:] == ["no_"]:
            return replace(usual, block=ThinkBlock.CLOSED, opening="", has_switch=False)
        return usual
