"""Turns the assistant's messages of a dialogue into the tokens that the model could have sampled in each turn."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orarl.errors import excerpt
from orarl.models.response_form import ResponseForm, ThinkBlock
from orarl.models.turns import ANY_CHAT, TurnEnd, render_chat, render_prompt
from orarl.oracles.dialogue import Message, write_out
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Fault, Oracle
from orarl.samples.dialogues import read_reasoning
from orarl.samples.sample import message_text


class _Unwritable(Exception):
    """Says why a message cannot be a turn of this model."""


@dataclass(frozen=True)
class DialogueEncoder:
    tokenizer: Any
    template_options: Mapping[str, Any]
    turn_end: TurnEnd
    form: ResponseForm
    max_tokens: int

    def build(self, sample: str, source: OracleText) -> Oracle:
        """Return the oracle with its turns. The other messages are left out, because the real tools will answer."""
        try:
            turns = [self._encode(message) for message in source.dialogue if message["role"] == "assistant"]
        except _Unwritable as error:
            return Oracle(sample, source, [], fault=Fault.MISSING, reason=str(error))
        token_ids = [token for turn in turns for token in turn]
        if len(token_ids) > self.max_tokens:
            reason = f"takes {len(token_ids)} tokens in its own turns, over the response limit of {self.max_tokens}"
            return Oracle(sample, source, [], fault=Fault.TOO_LONG, reason=reason)
        return Oracle(sample, source, token_ids, dialogue_turns=turns)

    def _encode(self, message: Message) -> list[int]:
        if message.get("tool_calls"):
            return self._encode_with_calls(message)
        token_ids = self.turn_end.encode(self.tokenizer, self.form.fit(write_out(message)))
        if not write_out(message).strip() or self.turn_end.comes_early(token_ids):
            raise _Unwritable("has an assistant's message that is empty, or that ends the turn before its own end")
        return token_ids

    def _encode_with_calls(self, message: Message) -> list[int]:
        """Let the chat template write the calls, because every family of models spells them in its own way."""
        calls = [_read_call(call) for call in message["tool_calls"]]
        written = {"role": "assistant", "content": message_text(message), "tool_calls": calls}
        if (reasoning := read_reasoning(message)) and self.form.block is not ThinkBlock.CLOSED:
            written |= {"reasoning_content": reasoning, "thinking": reasoning}
        prompt = render_prompt(self.tokenizer, ANY_CHAT, self.template_options, "A prompt of one question")

        def render(*later: Message) -> str:
            chat = render_chat(self.tokenizer, [*ANY_CHAT, written, *later], self.template_options)
            return chat[len(prompt) :] if chat.startswith(prompt) else ""

        text = render()
        if not all(call["function"]["name"] in text for call in calls):
            raise _Unwritable(
                "has tool_calls that the chat template does not write. Put each call into the message's content, "
                "as the model should write it"
            )
        for candidate in (text, render({"role": "tool", "content": "?"})):  # GLM stops at the next role's marker.
            token_ids = self.tokenizer.encode(candidate, add_special_tokens=False)
            for length, token in enumerate(token_ids, 1):
                if token in self.turn_end.stop_ids:
                    return list(token_ids[:length])
        return self.turn_end.encode(self.tokenizer, text.rstrip())


def _read_call(call: Any) -> dict[str, Any]:
    """Return a call in the form that chat templates take. OpenAI's form has the arguments as JSON text."""
    try:
        function = call.get("function") or call
        name, arguments = function["name"], function.get("arguments") or {}
        arguments = {**(json.loads(arguments) if isinstance(arguments, str) else arguments)}
    except (AttributeError, KeyError, TypeError, ValueError):
        name = None
    if not (name and isinstance(name, str)):
        raise _Unwritable(f"has the tool call {excerpt(call)}, which needs a name and a JSON object of arguments")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
