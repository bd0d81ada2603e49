import json
import random

import pytest

from orarl.tasks.maths.conclusions import as_traces, read_conclusion, why_wrong

CHOICES = "How many?\nA. 13\nB. 42\nC. 50"


@pytest.mark.parametrize(
    ("working", "answer", "question", "is_right"),
    [
        ("6 + 7 = 13. The answer is 13.", "42", "", False),
        ("6 * 7 = <<6*7=42>>42\n42 + 1 = 43\nA: 43", "42", "", False),
        ("42 - 5 = 37 are left.", "42", "", False),
        ("So there are 13 jars. I hope this helps!", "42", "", False),
        (r"It is \boxed{13}.", "42", "", False),
        ("所以答案是13。", "42", "", False),
        ("So 7 crates hold 42 jars.", "42", "", True),
        ("She pays **$1,200.00** in 3 days.", "1200", "", True),
        ("Hence x = -4.", "-4", "", True),
        (r"It is $\frac{3}{4}$.", "0.75", "", True),
        ("Multiply 6 by 7.", "42", "6 jars in each of 7 crates?", None),
        ("2+2", "4", "", None),
        ("6 * 7 = 42\nAnswer : Option C", "B", "", False),
        ("6 * 7 = 42\nANSWER:B", "B", "", True),
        ("6 * 7 = 42\nC", "42", CHOICES, False),
        ("6 + 7 = 13", "B", CHOICES, False),
        ("The answer is (b).", "42", CHOICES, True),
        ("The answer is a chair.", "B", "", None),
        ("The answer is Lyon.", "Paris", "", False),
        ("The answer is the city of paris.", "Paris", "", True),
        ("It lies on the Seine.", "Paris", "", None),
        ("The answer is the dog on the left.", "[1, 2, 3, 4]", "", None),
    ],
)
def test_where_working_arrives(working, answer, question, is_right):
    conclusion = read_conclusion(working, answer, question)
    assert (conclusion and conclusion.is_right) == is_right


def test_people_s_solutions_are_right_for_their_own_answers_and_wrong_for_others(shared_file):
    lines = [json.loads(line) for line in shared_file("data/gsm8k-train.jsonl").read_text().splitlines()]
    cases = [(*line["answer"].split("\n#### "), line["question"]) for line in lines]
    assert sum(bool(why_wrong(*case)) for case in cases) <= 0.02 * len(cases)
    others = random.Random(0).sample([answer for _, answer, _ in cases], len(cases))
    crossed = [(w, other, q) for (w, answer, q), other in zip(cases, others, strict=True) if other != answer]
    assert sum(bool(why_wrong(*case)) for case in crossed) >= 0.97 * len(crossed)


@pytest.mark.parametrize(
    "texts", [["New York", "NYC"], ["A fifth is 16.", r"0.15 * 80 = \boxed{12}"], ["<think>So.", "12"]]
)
def test_alternatives_are_never_joined(texts):
    assert as_traces(texts, "12") == texts
