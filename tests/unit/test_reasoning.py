"""A teacher's response, rewritten for a student's chat template."""

import pytest

from orarl.models.response_form import ResponseForm, ThinkBlock
from orarl.oracles.bare import is_bare
from orarl.toolkit.generate.chat_server import fit_reasoning

TAGGED, UNOPENED = "<think>\n2+2\n</think>\n\n4", "2+2\n</think>\n\n4"


@pytest.mark.parametrize(
    ("response", "finished", "absent", "opened", "closed"),
    [
        (TAGGED, True, TAGGED, UNOPENED, "2+2\n\n4"),
        (UNOPENED, True, TAGGED, UNOPENED, "2+2\n\n4"),
        ("2+2\n\n4", True, "2+2\n\n4", "2+2\n\n4\n</think>\n\n4", "2+2\n\n4"),
        ("<think>2+2=4", True, "2+2=4", "2+2=4\n</think>\n\n2+2=4", "2+2=4"),
        ("<think></think>2+2\n\n4", True, "<think></think>2+2\n\n4", "2+2\n\n4\n</think>\n\n4", "2+2\n\n4"),
        ("<think>\n2+", False, "<think>\n2+", "2+", "2+"),
    ],
    ids=["both tags", "its template opened", "no tags", "never closed", "an empty block", "cut off"],
)
def test_each_student_gets_the_tags_that_its_template_lacks(response, finished, absent, opened, closed):
    blocks = ThinkBlock.ABSENT, ThinkBlock.OPEN, ThinkBlock.CLOSED
    assert [fit_reasoning(response, finished, ResponseForm(block)) for block in blocks] == [absent, opened, closed]


@pytest.mark.parametrize(
    ("response", "annotation", "expected"),
    [
        ("42", "42", True),
        ("<think>\n\n</think>\n\nSo the final answer is **\\boxed{42}**.", "42", True),
        ("Answer: 42", "42", True),
        (r"\boxed{0.5}", r"\frac{1}{2}", True),
        ('<answer>[{"bbox_2d": [1, 2, 3, 4]}]</answer>', "[1, 2, 3, 4]", True),
        (r"6 * 7 = \boxed{42}", "42", False),
        (r"1 * 1 = \boxed{1}", "1", False),
        ("2 + 2 = 4\n#### 4", "2 + 2 = 4\n#### 4", False),
        ("<think>It is red.</think><answer>B</answer>", "B", False),
        ("<answer>\ndef f(x):\n    return x\n</answer>", "assert f(1) == 1", False),
    ],
)
def test_a_bare_answer_says_nothing_but_the_answer(response, annotation, expected):
    assert is_bare(response, annotation) == expected
