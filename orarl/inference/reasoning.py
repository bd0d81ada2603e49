"""Puts a response's reasoning into the think tags that a chat template expects."""

import enum
from collections.abc import Mapping
from typing import Any

from orarl.models.turns import encode_prompt
from orarl.tasks.formats import END_THINK, THINK

ANY_CHAT = ({"role": "user", "content": "?"},)  # A template ends every prompt alike, so this one shows how.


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

    @classmethod
    def of_template(cls, tokenizer: Any, template_options: Mapping[str, Any]) -> "ThinkBlock":
        if not tokenizer.chat_template:
            return cls.ABSENT
        token_ids = encode_prompt(tokenizer, ANY_CHAT, template_options, "A prompt of one question")
        return cls.after(tokenizer.decode(token_ids))


def join_reasoning(reasoning: str, content: str | None, block: ThinkBlock) -> str:
    """Return the response that a server's reasoning parser split in two.

    The parser drops both tags, and gives no content if the response ended inside the block.

        reasoning   content   the template   the response
        `2+2`       `4`       ABSENT         `<think>2+2</think>4`
        `2+2`       `4`       OPEN           `2+2</think>4`
        `2+`        None      ABSENT         `<think>2+`
    """
    opening = "" if block is ThinkBlock.OPEN else THINK
    ending = f"{END_THINK}{content}" if content else ""
    return f"{opening}{reasoning}{ending}"


def fit_reasoning(response: str, finished: bool, block: ThinkBlock) -> str:
    """Rewrite a teacher's response so that it can follow the prompts of a student whose template leaves `block`.

    A slash stands for line breaks here:

        the teacher wrote        ABSENT                    OPEN                     CLOSED
        `<think>2+2</think>4`    as it is                  `2+2</think>4`           `2+2/4`
        `2+2</think>4`           `<think>/2+2</think>4`    as it is                 `2+2/4`
        `2+2/4`                  as it is                  `2+2/4/</think>/4`       as it is

    In the last line, the teacher reasons without tags. All of its text then becomes the reasoning, and its last
    paragraph is repeated as the answer. An empty block would teach the student to skip its reasoning.
    """
    has_opening = response.lstrip().startswith(THINK)
    text = response.lstrip().removeprefix(THINK).lstrip()
    reasoning, closing, answer = text.partition(END_THINK)
    if not closing and not finished:
        return response if block is ThinkBlock.ABSENT else text
    if block is ThinkBlock.CLOSED:
        return f"{reasoning.rstrip()}\n\n{answer.lstrip()}".strip()
    if block is ThinkBlock.ABSENT:
        if not closing:
            return text
        return response if has_opening else f"{THINK}\n{text}"
    if closing and reasoning.strip():
        return text
    prose = answer.strip() if closing else text.rstrip()
    last_paragraph = prose.rpartition("\n\n")[2]
    return f"{prose}\n{END_THINK}\n\n{last_paragraph}"
