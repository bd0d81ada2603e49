import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from orarl import compute_score, oracle_text
from orarl.tasks.maths import symbolic


def score(response, truth):
    return compute_score("math", response, truth)["score"]


@pytest.mark.parametrize(
    ("response", "truth", "expected"),
    [
        ("#### 1000.0", "1,000", 1),
        (r"so $\boxed{0.5}$.", "1/2", 1),
        (r"<answer>-\dfrac{1}{2}</answer>", -0.5, 1),
        (r"\boxed{\$1{,}000}", "some work\n#### 1,000", 1),
        ("#### 72 clips.", 72, 1),
        (r"\boxed{3} no, #### 4", 4, 1),
        ("#### 4\nno, <answer>3</answer>", 4, 0),
        (r"<answer>\boxed{4}</answer>", 4, 1),
        ("\\boxed{4}\n#### Check\nIt holds.", 4, 1),
        (r"\boxed{4} and \boxed{5", 4, 1),
        ("\\boxed{5}\n#### Done", 5, 1),
        (r"so $\boxed 2$.", r"It is \fbox{2}", 1),
        ("#### **18**.", 18, 1),
        ("4", 4, 0),
        (r"\boxed{0.3333333}", "1/3", 0),
        (r"\boxed{9007199254740993}", "9007199254740992", 0),
    ],
)
def test_the_last_marked_answer_counts_by_its_value(response, truth, expected, monkeypatch):
    monkeypatch.setattr(symbolic, "are_equal", None)  # numbers need no other process
    assert score(response, truth) == expected


@pytest.mark.parametrize(
    ("truth", "extra", "oracle"),
    [
        ("2 + 2\n#### 4", {}, "2 + 2\n#### 4"),
        (r"It is $\boxed{4}$ in all.", {}, r"It is $\boxed{4}$ in all."),
        ("#### 4", {}, r"\boxed{4}"),
        (4.0, {}, r"\boxed{4}"),
        ("4", {"solution": r"2 + 2 = \boxed{4}"}, r"2 + 2 = \boxed{4}"),
        ("4", {"solution": "Add them."}, "Add them.\n\\boxed{4}"),
    ],
)
def test_the_oracle_is_the_worked_solution_or_else_the_boxed_answer(truth, extra, oracle):
    assert oracle_text("math", truth, extra) == oracle


@pytest.mark.parametrize(
    ("truth", "extra"),
    [("", {}), ("{4", {}), (r"so \boxed{}", {}), ("4", {"solution": "#### 5"}), ("So the answer is 5", {})],
)
def test_an_annotation_that_cannot_score_is_unusable(truth, extra):
    with pytest.warns(UserWarning, match="unusable"):
        assert oracle_text("math", truth, extra) == ""


def test_symbolic_answers_are_compared_from_threads():
    cases = {
        (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}"): 1,
        ("(x+1)^2", "x^2+2x+1"): 1,
        ("(x+1)^2", "x^2+1"): 0,
        (r"\sqrt{4}", "2"): 1,
        (r"2.5\pi", r"\frac{5\pi}{2}"): 1,
        (r"(3, \frac{\pi}{2})", r"\left(3, \pi/2\right)"): 1,
        (r"\{1, 2\}", r"\{2, 1\}"): 1,
        (r"\begin{pmatrix}1\\0.5\end{pmatrix}", r"\begin{pmatrix} 1 \\ \frac12 \end{pmatrix}"): 1,
        (r"18 \text{ dollars}", "18"): 1,
        ("1/0", "2"): 0,
    }
    with ThreadPoolExecutor(4) as threads:
        scores = threads.map(lambda case: score(rf"\boxed{{{case[0]}}}", case[1]), cases)
    assert dict(zip(cases, scores, strict=True)) == cases


def test_symbolic_answers_are_compared_from_a_daemonic_process():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(score, (r"\boxed{x+x}", "2x")) == 1


@pytest.mark.parametrize(("response", "truth"), [("5 million", 5), ("18 but maybe nineteen", 18), ("2**3", 23)])
def test_words_and_marks_that_change_a_number_are_not_dropped(response, truth):
    assert score(f"#### {response}", truth) == 0


def test_an_endless_answer_is_stopped_and_code_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(symbolic, "SECONDS", 1)
    with pytest.warns(UserWarning, match="not read within"):
        assert score(r"\boxed{9^{9^{9^{9}}}}", "2") == 0
    monkeypatch.undo()
    code = f"open('{tmp_path}/ran','w')"
    assert score(rf"\boxed{{{code}}}", "x") == score(rf"\boxed{{\text{{{code}}}}}", "x") == 0
    assert score(r"\boxed{x+x}", "2x") == 1
    assert not list(tmp_path.iterdir())


def test_a_symbolic_answer_counts_against_a_number():
    assert score(r"\boxed{2^{10}}", "1024") == 1


def test_real_solutions_are_their_own_oracles(shared_file):
    solutions = [json.loads(line)["answer"] for line in shared_file("data/gsm8k-train.jsonl").read_text().splitlines()]
    assert [oracle_text("math", solution) for solution in solutions] == solutions
    assert {score(rf"\boxed{{{solution.split()[-1].replace(',', '')}}}", solution) for solution in solutions} == {1}


@pytest.mark.parametrize(
    ("question", "swapped"),
    [
        ("The quotient is ____ and the remainder is ____.", 0),
        ("Give the quotient and the remainder, respectively.", 0),
        ("Find all roots.", 1),
    ],
)
def test_the_order_of_answers_counts_where_the_question_gives_one(question, swapped):
    scores = [compute_score("math", rf"\boxed{{{text}}}", "2, 1", {"question": question}) for text in ("2, 1", "1, 2")]
    assert [found["score"] for found in scores] == [1, swapped]
