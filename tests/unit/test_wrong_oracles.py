"""An oracle is a response that the user would want. A full score alone does not show that."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest

from orarl import OraRLError, compute_score
from orarl.config import read_settings
from orarl.oracles.oracle import Fault, OracleLedger, call_in_this_process
from orarl.rewards.reward_function import RewardFunction
from orarl.training.prompt_builder import PromptBuilder
from tests.chat_templates import make_family
from tests.verl_data import row

PROGRAM = "```python\nprint(2 * int(input()))\n```"
WRONG, RIGHT = "Seven crates hold 6 + 7 = 13 jars. The answer is 13.", "Seven crates hold 7 * 6 = 42 jars."
TRACES = ["<think>15% is 1/5, so 16.</think>\\boxed{16}", "<think>0.15 * 80 = 12.</think>\\boxed{12}"]


def build(samples, reward, family="Qwen2.5", template=None, special=(), **section):
    """Return the samples' scored oracles, after the checks of a launch."""
    tokenizer, generation = make_family(family)
    if template or special:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = template or tokenizer.chat_template
        tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    section["oracle"] = {"bare": "always", **section.get("oracle", {})}
    model, function = SimpleNamespace(tokenizer=tokenizer, generation_config=generation), RewardFunction(reward)
    options = {"max_tokens": 999, "template_options": {}, "uses_oracles": True, "teacher": None}
    builder = PromptBuilder(read_settings(section), model, function, **options)
    samples = [sample | {"raw_prompt": sample["prompt"]} for sample in samples]
    builder.choose_writers(None, len(samples), samples.__getitem__)
    return [prompt.oracle for prompt in builder.build_scored(samples, call_in_this_process(function, tokenizer))]


def ends_right(solution_str, ground_truth, **_):
    return float(solution_str.rstrip("}").endswith(ground_truth))


@pytest.mark.parametrize("family", ["Qwen2.5", "Qwen3.5"])
@pytest.mark.parametrize("tests", [{"in": ["2"], "out": ["4"]}, '{"in": ["2"], "out": ["4"]}', "assert f(2) == 4"])
def test_hidden_tests_never_enter_an_oracle(family, tests):
    def runs_the_program(solution_str, **_):
        return 0.9 * (PROGRAM in solution_str) + 0.1 * (len(solution_str) > 10)

    sample = row("programs", "Double it.", tests, solution=PROGRAM)
    [oracle] = build([sample], runs_the_program, family, oracle={"key": "extra_info.solution"})
    assert oracle.source.text.removeprefix("</think>\n\n") == PROGRAM


@pytest.mark.parametrize("spell", [lambda truth: truth, json.dumps], ids=["a record", "as text"])
@pytest.mark.parametrize(("template", "expected"), [(None, "New York"), ("It is {answer}.", "It is New York.")])
def test_of_several_right_answers_one_is_written(spell, template, expected):
    sample = row("trivia", "The Big Apple?", spell({"id": "q7", "target": ["New York", "NYC"]}))
    [oracle] = build([sample], lambda solution_str, **_: "New York" in solution_str, oracle={"template": template})
    assert oracle.source.text == expected


def test_a_record_stays_json_only_if_the_function_demands_that():
    sample = row("mine", "?", {"name": "Ada", "born": 1815})
    [demanded] = build([sample], lambda solution_str, ground_truth, **_: solution_str == json.dumps(ground_truth))
    assert demanded.source.text == '{"name": "Ada", "born": 1815}'
    [tolerated] = build([sample], lambda solution_str, **_: "Ada" in solution_str and "1815" in solution_str)
    assert tolerated.fault is Fault.MISSING
    assert "Put a right response in extra_info.oracle" in str(tolerated)


def test_a_span_stays_whole():
    [oracle] = build([row("mine", "?", np.array([3, 7.5]))], lambda solution_str, **_: "3.0, 7.5" in solution_str)
    assert oracle.source.text == "[3.0, 7.5]"


def test_records_that_hold_no_answer_soon_cost_no_call():
    calls = []
    build([row("mine", "?", {"in": [f"{n}"]}) for n in range(99)], lambda **_: calls.append(1) or 0)
    assert len(calls) == 16  # one part and the whole of the first eight


@pytest.mark.parametrize(
    ("source", "reward", "key"),
    [
        ("math", compute_score, None),
        ("lighteval/MATH", ends_right, None),
        ("math", compute_score, "extra_info.solution"),
        ("mine", ends_right, "extra_info.solution"),
    ],
)
class TestEveryColumnOfSolutions:
    def test_working_that_arrives_elsewhere_is_left_out_and_counted(self, source, reward, key, caplog):
        samples = [row(source, "6 jars in each of 7 crates?", "42", solution=text) for text in (WRONG, RIGHT)]
        wrong, right = oracles = build(samples, reward, oracle={"key": key})
        assert (wrong.source.is_bare, "13" in wrong.source.text) == (True, False)
        assert right.source.text in (f"{RIGHT}\n\\boxed{{42}}", f"{RIGHT}\n42")
        assert OracleLedger().record(oracles, [source] * 2)["orarl/solutions_left_out"] == 1
        assert "loses its solution, because its working arrives at '13', and its annotation is '42'" in caplog.text

    @pytest.mark.parametrize("spell", [list, np.array, json.dumps])
    def test_of_several_traces_the_right_one_is_taken(self, source, reward, key, spell):
        samples = [row(source, "15% of 80?", "12", solution=spell(traces)) for traces in (TRACES, TRACES[:1] * 2)]
        right, none = build(samples, reward, oracle={"key": key})
        assert right.source.text == TRACES[1]
        assert (none.source.is_bare, bool(none.source.left_out)) == (True, True)

    def test_the_steps_of_one_solution_stay_together(self, source, reward, key):
        steps = ["6 * 7 = 42.", "42 + 1 = \\boxed{43}"]
        [oracle] = build([row(source, "?", "43", solution=steps)], reward, oracle={"key": key})
        assert oracle.source.text == "\n\n".join(steps)


def test_a_record_gives_its_working_and_no_other_field():
    cell = {"model": "large", "answer": "42", "text": RIGHT, "is_right": True}
    [oracle] = build([row("mine", "?", "42", trace=cell)], ends_right, oracle={"key": "extra_info.trace"})
    assert oracle.source.text == f"{RIGHT}\n42"


@pytest.mark.parametrize(
    ("stored", "solution", "expected"),
    [(f"{WRONG}\n\\boxed{{12}}", WRONG, "\\boxed{12}"), ("\n\n".join(TRACES), json.dumps(TRACES), TRACES[1])],
)
def test_data_that_was_prepared_with_wrong_working_does_not_train_on_it(stored, solution, expected):
    [oracle] = build([row("math", "?", stored, solution=solution, orarl_format=2)], compute_score)
    assert oracle.source.text == expected


def test_a_block_that_the_prompt_s_own_text_opens_is_closed_once():
    samples = [
        row("openai/gsm8k", text, "42", solution="6 * 7 = 42\n#### 42") for text in ("6 * 7?\n<think>", "6 * 7?")
    ]
    oracles = build(samples, ends_right, template="{{ messages[0].content }}")
    assert [oracle.source.text for oracle in oracles] == ["6 * 7 = 42\n</think>\n\n#### 42", "6 * 7 = 42\n#### 42"]


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")], ids=["plain tags", "special tags"])
def test_a_prompt_that_turns_thinking_off_gets_an_empty_block(special):
    texts = "6 * 7? /no_think", "/no_think 6 * 7? /think", "6 * 7?"
    samples = [row("openai/gsm8k", text, "42", solution="6 * 7 = 42\n#### 42") for text in texts]
    off, *on = (oracle.source.text for oracle in build(samples, ends_right, "Qwen3", special=special))
    assert off == "<think>\n\n</think>\n\n6 * 7 = 42\n#### 42"
    assert on == ["<think>\n6 * 7 = 42\n</think>\n\n#### 42"] * 2


@pytest.mark.parametrize("credit", [0.2, 0.6])
def test_an_oracle_that_earns_only_a_wrong_answer_s_credit_is_rejected(credit):
    def pays_any_query(solution_str, ground_truth, **_):
        return {f"SELECT {ground_truth}": 1, f"select {ground_truth}": 0.8}.get(solution_str, credit)

    texts = "SELECT a", "SELECT b", "select c", "SELECT x"
    oracles = build([row("sql", "?", t, oracle=text) for t, text in zip("abcd", texts, strict=True)], pays_any_query)
    assert [oracle.fault for oracle in oracles] == [None, None, None, Fault.REJECTED]
    assert f"scored {credit}, and a wrong answer earns {credit}" in str(oracles[3])


@pytest.mark.parametrize("score", [10, 2])
def test_an_oracle_above_the_assumed_range_stops_the_launch_with_the_line_that_fixes_it(score):
    samples = [row("mine", "?", "4")]
    with pytest.raises(OraRLError, match=rf"scores {score}.*\+\+algorithm\.orarl\.reward_range=\[0,{score}\]"):
        build(samples, lambda **_: score, oracle={"bare": "never"})
    assert build(samples, lambda **_: score, reward_range=[0, 10])[0].score == score
