"""Puts the reasoning of a served model or of a teacher back into think tags."""

from orarl.models.response_form import ResponseForm, ThinkBlock, find_final_answer
from orarl.tasks.formats import END_THINK, THINK, read_channels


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
    response = read_channels(response)
    text = response.lstrip().removeprefix(THINK).lstrip()
    if END_THINK not in text and not finished:
        return response if form.block is ThinkBlock.ABSENT else text
    reasoning, tag, answer = text.rpartition(END_THINK)
    if form.thinks and not (reasoning.strip() or find_final_answer(answer)):
        # The teacher reasons without tags, and an empty block would teach the student to skip its reasoning.
        last_paragraph = answer.strip().rpartition("\n\n")[2]
        return form.fit(f"{answer.strip()}\n{END_THINK}\n\n{last_paragraph}")
    if not tag:
        return form.fit(text)
    return form.fit(response if response.lstrip().startswith(THINK) else f"{THINK}\n{text}")
