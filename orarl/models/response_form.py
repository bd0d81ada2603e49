"""The form that a chat template and a prompt give a response's reasoning and answer, and the fitting of text to it."""

import enum
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from orarl.errors import OraRLError
from orarl.models.turns import ANY_CHAT, TurnEnd, has_template, render_chat, render_prompt
from orarl.samples.sample import Sample, message_text, read_messages
from orarl.tasks.formats import END_THINK, OPEN, THINK
from orarl.tasks.maths.marks import find_answer

_REASONING, _ANSWER = "9876543210", "0123456789"
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n")
_STATES_THE_ANSWER = re.compile(r"\banswer\W{0,3}(?:is|:)|答案", re.IGNORECASE)
_TAGS = re.compile(rf"\s*(?:{THINK}|{END_THINK})\s*")
_SOFT_SWITCH = re.compile(r"(?<![<\w])/(no_)?think\b")  # Qwen3 obeys the last of these, though its template does not.


class ThinkBlock(enum.Enum):
    """What a chat template leaves at the end of each prompt."""

    ABSENT = "absent"  # The model opens a block itself, if it wants one.
    OPEN = "open"  # The response starts inside the block, and must close it.
    CLOSED = "closed"  # The template has written an empty block, which turns thinking off.

    @classmethod
    def after(cls, prompt: str) -> "ThinkBlock":
        if prompt.rstrip().endswith(THINK):
            return cls.OPEN
        return cls.CLOSED if prompt.rstrip().endswith(END_THINK) else cls.ABSENT


@dataclass(frozen=True)
class ResponseForm:
    """A response is `opening`, reasoning, `closing` and the answer, or else `lead` and the answer.

    With a slash for a line break:

        template                 block    opening       closing           lead
        Qwen2.5, Llama           ABSENT
        Qwen3                    ABSENT   `<think>/`    `/</think>//`     `<think>//</think>//`
        Qwen3.5                  OPEN                   `/</think>//`     `</think>//`
        either, thinking off     CLOSED
        gpt-oss                  ABSENT   the markers of its channels `analysis` and `final`
    """

    block: ThinkBlock = ThinkBlock.ABSENT
    opening: str = ""
    closing: str = f"\n{END_THINK}\n\n"
    lead: str = ""
    has_switch: bool = False  # `enable_thinking=false` would turn the thinking off.

    @property
    def thinks(self) -> bool:
        return self.block is ThinkBlock.OPEN or bool(self.opening)

    @property
    def is_required(self) -> bool:
        """Whether the model cannot answer in another form. A think block that it opens itself, it may leave out."""
        return self.block is ThinkBlock.OPEN or (bool(self.opening) and THINK not in self.opening)

    def fit(self, text: str, final: str = "", is_bare: bool = False) -> str:
        """Return a finished response in this form. `final` is its final answer, where the caller knows that.

            the text                no thinking   OPEN                            CLOSED
            `<think>2+2</think>4`   as it is      `2+2</think>4`                  `2+2//4`
            `2+2 is #### 4`         as it is      `2+2 is #### 4/</think>//#### 4`  as it is
            `4`, or a program       as it is      `</think>//4`                   as it is

        A text without a think block becomes the reasoning if its final answer can be told from the rest.
        """
        if self.block is ThinkBlock.CLOSED:
            return self.lead + (_TAGS.sub("\n\n", text).strip() if _TAGS.search(text) else text)
        if not self.thinks or (self.is_required and self.opening and text.startswith((self.opening, self.lead))):
            return text
        before, tag, after = text.rpartition(END_THINK)
        reasoning, answer = _without_tags(before), _without_tags(after) if _TAGS.search(text) else text
        if reasoning and not final and END_THINK in self.closing and not _TAGS.search(_inside(before) + after):
            return f"{self.opening}{_inside(before)}{tag}{after}"  # The author's spacing around the tag stays.
        if not (reasoning or is_bare):
            reasoning, answer = _split(answer, final.strip())
        return f"{self.opening}{reasoning}{self.closing}{answer}" if reasoning else self.lead + answer


def find_final_answer(text: str, annotation: str = "") -> str:
    """Return the text's marked answer, or a last sentence that states one or holds the annotation, or nothing."""
    text = text.rstrip()
    sentence, marked = _SENTENCE_END.split(text)[-1], find_answer(text)
    is_stated = _STATES_THE_ANSWER.search(sentence)
    if marked is not None:
        is_last = marked.end > len(text) - len(sentence)
        if is_last or not is_stated or text.startswith(OPEN, marked.start):
            return text[marked.start : marked.end]
    holds_annotation = annotation.strip() and re.search(rf"(?<!\w){re.escape(annotation.strip())}(?!\w)", sentence)
    return sentence.strip() if is_stated or holds_annotation else ""


def read_response_form(tokenizer: Any, template_options: Mapping[str, Any], turn_end: TurnEnd) -> ResponseForm:
    """Find the form from what the chat template writes around an answer, with and without reasoning."""
    if not has_template(tokenizer, template_options):
        return ResponseForm()
    prompt, switched = (
        render_prompt(tokenizer, ANY_CHAT, options, "A prompt of one question")
        for options in (template_options, {**template_options, "enable_thinking": False})
    )
    block, is_switched_off = ThinkBlock.after(prompt), ThinkBlock.after(switched) is ThinkBlock.CLOSED
    form = ResponseForm(block, has_switch=block is not ThinkBlock.CLOSED and is_switched_off)

    def before_answer(**fields: str) -> str:
        chat = render_chat(
            tokenizer, [*ANY_CHAT, {"role": "assistant", "content": _ANSWER, **fields}], template_options
        )
        return chat[len(prompt) :].rpartition(_ANSWER)[0] if chat.startswith(prompt) else ""

    lead = before_answer()
    if block is ThinkBlock.CLOSED:
        return replace(form, lead=lead if lead.isspace() else "")
    opening, has_reasoning, closing = before_answer(reasoning_content=_REASONING, thinking=_REASONING).partition(
        _REASONING
    )
    if block is ThinkBlock.OPEN:
        closing = closing if END_THINK in closing else form.closing
        return replace(form, closing=closing, lead=closing.lstrip())
    # A base model was not trained on its template, and some models that never think have one that could show thoughts.
    thinks = turn_end.follows_template and (form.has_switch or THINK not in opening)
    if thinks and has_reasoning and opening.strip() and lead.strip():
        return replace(form, opening=opening, closing=closing, lead=lead)
    return form


def _inside(before_the_end: str) -> str:
    return before_the_end.lstrip().removeprefix(THINK).lstrip()


def _without_tags(text: str) -> str:
    return _TAGS.sub("\n", text).strip()


def _split(text: str, final: str) -> tuple[str, str]:
    """Return the reasoning and the final answer of a text that has no think block."""
    if not final or final not in text:
        final = find_final_answer(text)
    working = text.rstrip().removesuffix(final)
    if not (final and working.strip()):
        return "", text
    return working.strip() if working.endswith("\n") else text.strip(), final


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
