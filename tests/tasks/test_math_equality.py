"""Which maths answers earn the reward. Each pair is an annotation and what a response boxes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from orarl import compute_score, oracle_text
from orarl.tasks.maths import symbolic

EQUAL = [
    # powers of ten
    ("6.67e-11", r"6.67 \times 10^{-11}"),
    ("4.5E33", r"45 \cdot 10^{32}"),
    (r"1.6 \times 10^{-19}", "1.6\u00d710\u207b\u00b9\u2079"),
    ("1000", "10^3"),
    ("3e8", r"3 \times 10^8 \text{ m/s}"),
    ("2.5e-3", r"2.5 \times 10^{-3}\,\mathrm{~cm}^{2}"),
    (r"\frac{1}{2^{2007}}", "2^{-2007}"),
    # spellings of a number
    ("1250", "1 250"),
    ("1,250,000.5", r"1\,250\,000.5"),
    (r"10,\!080", "10080"),
    ("7", r"\mathbf{007}"),
    ("73", r"\textbf{(073) }"),
    ("-3", "\u22123"),
    ("3.5", "3 1/2"),
    (r"-3\tfrac12", "-7/2"),
    ("2.5", "2\u00bd"),
    ("1/3", r"0.\overline{3}"),
    ("9000", r"9 \text{ thousand}"),
    ("6", "2(3)"),
    ("1011_2", "1011_{2}"),
    ("1011_2", "1011"),
    # percentages
    ("0.25", r"25\%"),
    ("25", r"25\%"),
    ("25", "25 percent"),
    (r"25\%", "25"),
    (r"25\%", r"\frac14"),
    (r"0.2\%", "0.002"),
    (r"33\frac{1}{3}\%", r"\frac{1}{3}"),
    # units
    ("15 (balls)", "15"),
    ("12", r"12 \text{ square meters}"),
    (r"5\text{ cm}", "5 centimetres"),
    (r"90^\circ", "90"),
    ("90", "90\u00b0"),
    ("300", r"300\,\text{K}"),
    (r"2\pi", r"2\pi \text{ cm}"),
    (r"\$4.50", "4.5 dollars"),
    ("68", "68\u4e0b"),
    ("6:40", r"06:40 \text{ p.m.}"),
    ("3:2", "6:4"),
    ("9:16", r"\frac{9}{16}"),
    ("9.8", r"9.8\,\mathrm{m/s^2}"),
    (r"9.8 \mathrm{~m/s^2}", r"9.8\,\mathrm{m\,s^{-2}}"),
    (r"12 \text{ cm}^2", "12 square centimeters"),
    ("47", r"47\,\mathrm{k\Omega}"),
    ("12", "12 m"),
    ("2 m", "m + m"),
    (r"2\sqrt{3}", r"2\sqrt{3} cm"),
    ("5", "5th"),
    ("4", r"4\text{ ways to choose}"),
    ("2 hours 30 minutes", r"2\text{ hours }30\text{ minutes}"),
    # options and words
    (r"\textbf{(B) }72", "72"),
    (r"\textbf{(B) }72", "B"),
    ("B", r"\text{(B)}"),
    ("B", "(B) 72"),
    ("72", r"\text{(B) } 72"),
    (r"\text{even}", "Even"),
    ("No solution", r"\text{no solution}"),
    # equations
    ("5", "x = 5"),
    ("x = 5", "5"),
    ("5", "2 + 3 = 5"),
    ("25", "m + n = 25"),
    ("5", "|AB| = 5"),
    (r"T_{\text{max}} = 5", "5"),
    ("2x", r"\frac{dy}{dx} = 2x"),
    (r"f^{\prime}(x) = 2x", "2x"),
    ("(1, 2)", "(x, y) = (1, 2)"),
    ("(x, y) = (1, 2)", "(1, 2)"),
    ("(1, 2)", "y = 2, x = 1"),
    ("x = 1, y = 2", "(1, 2)"),
    ("1, 2", r"x \in \{1, 2\}"),
    (r"\frac{1}{2} m g h", "0.5 mgh"),
    (r"\frac{N R T}{V}", "NRT/V"),
    ("4", r"\boxed{4}"),
    (r"\frac12", r"P(A) = \frac{3}{6} = 0.5"),
    ("y = 2x + 1", "y = 1 + 2x"),
    ("y = 2x + 1", "2x - y + 1 = 0"),
    ("x^2 + y^2 = 1", "y^2 + x^2 - 1 = 0"),
    ("f(x) = x + 1", "1 + x"),
    (r"\frac{\sqrt2}{2}", r"\frac{1}{\sqrt{2}} \approx 0.707"),
    ("0.71", r"\frac{\sqrt{2}}{2} \approx 0.71"),
    ("1.41", r"x \approx 1.41"),
    # lists, points and intervals
    ("2, 5", r"x = 5 \text{ or } x = 2"),
    ("-2, 2", r"\pm 2"),
    (r"1 \pm \sqrt{2}", r"1 - \sqrt2, 1 + \sqrt2"),
    ("x = 1, y = 2", "y = 2, x = 1"),
    ("(45,2),(-10,-9)", "(-10, -9) and (45, 2)"),
    ("(1,250)", "(1, 250)"),
    ("1,000, 2,000", "2000, 1000"),
    (r"(-\infty, 2]", r"\left(-\infty, \frac42\right]"),
    (r"(-\infty, 0) \cup (1, \infty)", r"(1, \infty) \cup (-\infty, 0)"),
    ("x < 2", "2 > x"),
    (r"x \in [1, 2]", "[1, 2]"),
    # expressions
    (r"3\sqrt{2}", "3\u221a2"),
    (r"2+3\mathrm{i}", "3i + 2"),
    (r"\frac{1}{i}", "-i"),
    ("8t", r"t \cdot 8"),
    ("m g h", "hgm"),
    ("0.1x", r"\frac{x}{10}"),
    (r"\sqrt{3+2\sqrt{2}}", r"1+\sqrt{2}"),
    (r"\frac12", r"\sin 30^\circ"),
    ("3", r"\log_2(8)"),
    ("3", r"\log_2 8"),
    (r"\mathrm{e}^{2}", "e^2"),
]
DIFFERENT = [
    # small and large numbers
    ("0", "1.6\u00d710\u207b\u00b9\u2079"),
    ("6.67e-11", r"6.67 \times 10^{-12}"),
    ("2^{-80}", "2^{-81}"),
    (r"\frac{\pi}{10^{90}}", r"\frac{\pi}{10^{91}}"),
    (r"\frac{\pi}{10^{30}}", "0"),
    ("0.0000001x", "0.0000002x"),
    ("(0.0000001, 1)", "(0.0000002, 1)"),
    ("x < 0.0000001", "x < 0.0000002"),
    ("10^{70}", "10^{70}+1"),
    (r"\sqrt{2}", "1.414214"),
    # parts that a lenient reader drops
    ("42", "40 2"),
    ("5", "2(3)"),
    ("43x", "40 3x"),
    ("42", "42 or 43"),
    ("42", r"42 \text{ or more}"),
    ("42", r"42 \text{ (or 43)}"),
    ("42", "42, 43"),
    ("42", "41 = 42"),
    ("42", "x = 41 = 42"),
    ("x = 42", "x = 41 = 42"),
    ("42", r"42 \approx 43"),
    ("42", r"42 \pm 1"),
    ("42", r"42\text{ squared}"),
    ("42", r"\text{not } 42"),
    ("42", "42!"),
    ("1, 2", r"1, 2, \ldots"),
    ("y", "y'"),
    ("42", r"42.9 \approx 42"),
    ("0", r"10^{-19} \approx 0"),
    ("3", r"x \not= 3"),
    ("3", r"\sin x = 3"),
    ("5", r"\sin\alpha \cos\beta \sin\gamma \cos\delta \sin\theta \cos\varphi \tan\omega + 1 = 5"),
    ("f(1) = 2", "f(3) = 2"),
    ("x + y = 5", "5"),
    ("(A)(C)", "A"),
    ("0.36", "1.2.3"),
    ("8", r"3 \text{ or } \boxed{8}"),
    ("x = 5", "y = 5"),
    ("1", "2x + z = 1"),
    ("B", r"\text{(B) or (C)}"),
    ("B", "(B), (C)"),
    (r"\textbf{(B) }72", "(C) 72"),
    (r"\textbf{(B) }72", "(B) 63"),
    # units, percentages and bases
    ("8t", "8"),
    ("8", "8m"),
    (r"\frac{1}{2} mgh", r"\frac12"),
    ("6 abc", "6 xyz"),
    ("2mg", "2"),
    (r"4+5\mathrm{j}", "9"),
    (r"8\mathrm{t}", "8"),
    (r"\frac{1}{2}\mathrm{mv}^2", r"\frac12"),
    (r"5\text{ m/s}", r"5\text{ m/s}^2"),
    (r"5\text{ J}", r"5\text{ kJ}"),
    (r"5\,\mu\text{m}", r"5\text{ m}"),
    (r"30^\circ C", r"30^\circ F"),
    (r"20\%\text{ increase}", r"20\%\text{ decrease}"),
    (r"3\text{ cats}, 4\text{ dogs}", r"4\text{ cats}, 3\text{ dogs}"),
    (r"5\text{ ft }6\text{ in}", r"6\text{ ft }5\text{ in}"),
    ("7 R 2", "2 R 7"),
    ("5", "5\\text{\u4ee5\u4e0a}"),
    ("5", r"5\text{!}"),
    ("3", r"3\text{ below zero}"),
    ("3:4:5", "3:5:4"),
    ("6:40 PM", "3:20 PM"),
    ("2", "2 x y"),
    ("2", r"2\text{ pi}"),
    ("9", "9 million"),
    (r"5\text{ cm}", r"5\text{ m}"),
    ("0.3", r"0.3\%"),
    (r"25\%", r"0.25\%"),
    ("101_2", "101_3"),
    ("101", "101_3"),
    ("6:40", "3:20"),
    (r"6:40 \text{ a.m.}", r"6:40 \text{ p.m.}"),
    (r"3+4\mathrm{i}", "7"),
    # order
    ("BCA", "ABC"),
    (r"\angle ABC", r"\angle BAC"),
    ("listen", "silent"),
    ("(1, 2)", "(2, 1)"),
    ("(1, 2)", "[1, 2]"),
    ("x = 1, y = 2", "2, 1"),
    ("1, 1, 2", "1, 2, 2"),
    ("R + r", "2r"),
    (r"\Omega", r"\omega"),
    ("cat", "act"),
    ("(1, 2)", "y = 1, x = 2"),
    ("(1, 3)", r"x = 1 \text{ or } x = 3"),
    ("(1, 2)", r"\{1, 2\}"),
    (r"x < 1 \text{ or } x > 3", r"x < 1 \text{ and } x > 3"),
]


def score(response, truth, **options):
    return compute_score("math", response, truth, **options)["score"]


@pytest.mark.parametrize(("truth", "answer"), EQUAL)
def test_another_spelling_of_the_answer_earns_the_reward(truth, answer):
    assert score(rf"\boxed{{{answer}}}", truth) == 1


@pytest.mark.parametrize(("truth", "answer"), DIFFERENT)
def test_another_answer_earns_nothing(truth, answer):
    assert compute_score("math", rf"\boxed{{{answer}}}", truth) == {"score": 0, "annotation_ok": 1}


@pytest.mark.parametrize(
    ("response", "truth", "expected"),
    [
        (r"<think>\boxed{4}", 4, 0),
        (r"<think>\boxed{4}</think>I am unsure.", 4, 0),
        (r"\boxed{4}?</think>\boxed{5}", 5, 1),
        (r"\boxed{3} or \boxed{4}", 4, 0),
        (r"$x=\boxed{8}$ and $x=\boxed{3}$", "3, 8", 1),
        (r"\boxed{\frac12} or \boxed{0.5}", "0.5", 1),
        ("\\boxed{4}\n\n#### Step 3: Check", 4, 1),
        ("\\boxed{4}\n\n#### 3) Check it", 4, 1),
        ("#### 4\n\n#### 3. Check\nIt holds.", 4, 1),
        (r"**\boxed{3}** cm or maybe **\boxed{4}** cm", 4, 0),
        (r"\boxed{3}, no, \boxed{4}", 4, 1),
        (r"y = \boxed{8}, x = \boxed{3}", "x = 3, y = 8", 1),
        (r"y = \boxed{3}, x = \boxed{8}", "x = 3, y = 8", 0),
        (r"$\boxed 2\sqrt3$", 2, 0),
        ("\\boxed{4}\n#### 2) $n=3$\nIt holds.\n#### Step 5", 4, 1),
        ("#### 4 Apples", 4, 1),
    ],
)
def test_only_the_whole_answer_after_the_reasoning_counts(response, truth, expected):
    assert score(response, truth) == expected


def test_a_response_to_an_open_think_block_must_close_it():
    scores = [score(text, 4, starts_in_think_block=True) for text in (r"Maybe \boxed{4}, but", r"</think>\boxed{4}")]
    assert scores == [0, 1]


def test_a_listed_option_may_be_given_by_its_letter_or_its_value():
    extra = {"question": "What is 6 times 7?\nA. 36\nB. 42"}
    for truth in ("B", "42"):
        assert [score(rf"\boxed{{{a}}}", truth, extra_info=extra) for a in ("B", "42", "A", "36")] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("truth", "solution", "oracle"),
    [
        (["4"], ["First.", "Second."], "First.\n\nSecond.\n\\boxed{4}"),
        ("['4']", r'["So \\boxed{4}.", "Or \\boxed{4}."]', r"So \boxed{4}."),
        (["2", "5"], None, r"\boxed{2, 5}"),
        (
            "2, 5",
            r"One is \boxed{2}. The other is \boxed{5}.",
            "One is \\boxed{2}. The other is \\boxed{5}.\n\\boxed{2, 5}",
        ),
        ("['2' '5']", None, r"\boxed{2, 5}"),
        (["0.5", "1/2"], None, r"\boxed{0.5}"),
        (r"\boxed{3}", "<answer> 3 </answer>", r"\boxed{3}"),
        ("4", "N/A", r"\boxed{4}"),
        ("<answer> 4 </answer>", "<answer> 4 </answer>", r"\boxed{4}"),
        ("4", r"<think>So \boxed{4}.</think>", "<think>So \\boxed{4}.</think>\n\\boxed{4}"),
        ("<think>2 + 2</think><answer>4</answer>", None, "<think>2 + 2</think><answer>4</answer>"),
    ],
)
def test_answers_and_solutions_are_read_whole(truth, solution, oracle):
    assert oracle_text("math", truth, {"solution": solution}) == oracle


@pytest.mark.parametrize(
    "truth",
    [
        *("N/A", "n/a", "#DIV/0!", "#REF!", "#N/A", "nan", "None", "--", "tbd", "?", "NULL", r"\boxed{N/A}"),
        *("$N/A$", r"\text{N/A}", "(null)", "TBD.", "Not available", "1/2/24", r"['\frac{1}{2}']"),
        *("3-Mar", "Jan-02", "2024-03-04", "3/4/2024", ["4", "N/A"], "Dividing, $x = 4$.\n\nHence $x$ is even."),
    ],
    ids=str,
)
def test_a_placeholder_or_a_solution_without_an_answer_has_no_oracle(truth):
    with pytest.warns(UserWarning, match="has no oracle"):
        assert oracle_text("math", truth) == ""


@pytest.mark.filterwarnings("ignore:.*not read within")
def test_a_slow_answer_holds_up_no_other(monkeypatch):
    """The quick answers must all be scored while the slow one is under way, so no time is measured."""
    assert score(r"\boxed{y+y}", "2y") == 1
    monkeypatch.setattr(symbolic, "SECONDS", 4)
    is_sent, ask = threading.Event(), symbolic._WORKERS.ask
    monkeypatch.setattr(symbolic._WORKERS, "ask", lambda request: is_sent.set() or ask(request))
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(score, r"\boxed{8^{9^{9^{9}}}}", "3")
        is_sent.wait()
        assert [score(rf"\boxed{{y+{n}y}}", f"{n + 1}y") for n in (2, 3, 4)] == [1, 1, 1]
        assert not slow.done()
        assert slow.result() == 0


@pytest.mark.filterwarnings("ignore:.*unusable")
@pytest.mark.parametrize("name", ["rewards", "maths-answers"])
def test_the_reported_rewards_are_right(shared_file, name):
    cases = map(json.loads, shared_file(f"inputs/{name}.jsonl").read_text().splitlines())
    for case in cases:
        result = compute_score(case["data_source"], case["response"], case["ground_truth"])
        assert result["score"] == (0 if case.get("lenient_only") else case["score"]), case
