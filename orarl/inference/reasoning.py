"""Puts the reasoning of a served model or of a teacher back into think tags."""

from orarl.models.response_form import ResponseForm, ThinkBlock
from orarl.tasks.formats import END_THINK, THINK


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


def fit_reasoning(response: str, finished: bool, form: ResponseForm) -> str:
    """Rewrite a teacher's response for a student. It gets any <think> that the teacher's template wrote."""
    text = response.lstrip().removeprefix(THINK).lstrip()
    if END_THINK not in text:
        if not finished:
            return response if form.block is ThinkBlock.ABSENT else text
        return form.fit(text)
    return form.fit(response if response.lstrip().startswith(THINK) else f"{THINK}\n{text}")
