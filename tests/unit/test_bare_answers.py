"""Which oracles are bare answers, when they are withheld, and how their groups then train."""

from statistics import mean, stdev

import pytest

from orarl import OraRLError
from orarl.oracles.bare import is_bare
from orarl.oracles.oracle import Fault
from tests.plain_plan import plain_plan
from tests.stepping import Driver
from tests.verl_data import row

REASONED, WRONG = "let me think it over: 4", "let me think it over: 5"


def sample(source="mine", question="?", **extra_info):
    return row(source, question, "4", **extra_info)


@pytest.mark.parametrize(
    ("text", "annotation", "expected"),
    [
        ("</think>\n\nAnswer: 34", "34", True),
        (r"<think></think>\boxed{2 \sqrt { 5 }}", r"2 \sqrt { 5 }", True),
        (r"Therefore, the final answer is $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}", True),
        ("<answer>3 to 7.5</answer>", "[3, 7.5]", True),
        ("#### 1,200", "1,200", True),
        ("所以答案是4", "4", True),
        ("2 + 2 = 4", "4", False),
        ("We add 3 and 4.</think>7", "We add 3 and 4.</think>7", False),
        ("2 * 2 / 2 = 2", "2", False),
        ("<think>It has four legs.</think><answer>B</answer>", "B", False),
        ("2 + 2\n#### 4", "2 + 2\n#### 4", False),  # The annotation is a worked solution itself.
    ],
)
def test_an_oracle_is_bare_if_it_has_no_word_beyond_the_answer(text, annotation, expected):
    assert is_bare(text, annotation) is expected


@pytest.mark.parametrize(
    ("source", "after_prompt", "bare", "reason"),
    [
        ("math_dapo", "", "auto", "maths data"),
        ("numina_olympiads", "", "auto", "maths data"),
        ("mine", "<think>\n", "auto", "opens a <think> block"),
        ("mine", "", "auto", None),
        ("mine", "", "never", "oracle.bare=never"),
        ("math_dapo", "<think>\n", "always", None),
    ],
)
def test_a_bare_answer_is_withheld_where_reasoning_is_expected(source, after_prompt, bare, reason):
    driver = Driver({"oracle": {"bare": bare}}, after_prompt)
    oracle = driver.build(sample(source)).oracle
    assert (oracle.fault, bool(oracle.token_ids)) == ((Fault.BARE, False) if reason else (None, True))
    assert (reason or "") in oracle.reason
    assert driver.build(sample(source, oracle="2 + 2</think>4")).oracle.fault is None


def test_sft_keeps_bare_answers_because_it_has_nothing_else_to_train_on():
    assert Driver({"advantages": "sft"}).build(sample("math_dapo")).oracle.fault is None


def test_a_wrong_value_is_refused_with_the_choices():
    with pytest.raises(OraRLError, match=r"oracle.bare cannot be False. Choose from: always, auto, never"):
        Driver({"oracle": {"bare": False}})


def test_the_step_that_shows_the_reasoning_already_trains_without_the_bare_answer_and_on_the_others_scale():
    driver, responses = Driver(), [REASONED, WRONG, REASONED, WRONG, WRONG, REASONED]
    step = driver.step((sample(), responses), (sample("other"), ["4", "5", "5", "4"]))
    scores = [float(text == REASONED) for text in responses]
    withheld = plain_plan(scores, [0] * 6, [False] * 6)
    direct = plain_plan([1, 0, 0, 1, 1], [0] * 5, [False] * 4 + [True])
    assert step.plan.keep.tolist() == [*withheld, *(7 + number for number in direct)]  # Row 6 is the bare oracle.
    assert step.plan.advantages == pytest.approx([*withheld.values(), *direct.values()], abs=1e-6)
    assert step.metrics["orarl/oracles_bare"] == 1
    assert [driver.build(sample(source)).oracle.fault for source in ("mine", "other")] == [Fault.BARE, None]


def test_a_run_whose_oracles_are_all_withheld_starts_and_says_so_once(caplog):
    driver = Driver()
    for _ in range(2):
        step = driver.step(*[(sample("math_dapo", question), ["4", "5", "5"]) for question in "ab"])
    assert (step.metrics["orarl/oracles_bare"], len(step.plan.keep)) == (2, 6)
    as_grpo = [(score - mean([1, 0, 0])) / stdev([1, 0, 0]) for score in (1, 0, 0)]
    assert step.plan.advantages == pytest.approx(as_grpo * 2, abs=1e-5)
    assert caplog.text.count("2 of 2 oracles of math_dapo are bare answers, and are withheld because") == 1
    assert "extra_info.solution" in caplog.text


@pytest.mark.parametrize(
    "responses",
    [
        [WRONG] * 8,  # It rambles and earns nothing.
        ["4", "4", "so 4", "5", "4", "4", WRONG, WRONG],  # It answers directly.
        ["4", "4", "4", "4", "4", REASONED, WRONG, "5"],  # It seldom reasons, and gains nothing by it.
    ],
)
def test_other_models_keep_their_oracles(responses):
    driver = Driver()
    assert [driver.step((sample(), responses)).metrics["orarl/oracles_bare"] for _ in range(30)] == [0] * 30


def word_f1(solution_str, ground_truth, **_):
    words = solution_str.split()
    return 2 * (ground_truth in words) / (len(words) + 1)


@pytest.mark.parametrize(
    ("reward", "responses"),
    [
        (word_f1, ["I think 4 or so", "it may be 4", "no idea at all", "well 4 then"]),  # Rambling earns a part.
        (word_f1, ["so 2 + 2 = 4", "so 2 + 2 = 4", "2 + 2 = 4", "so 2 + 3 = 5"]),  # Working costs reward.
        (lambda solution_str, **_: 1.0 if solution_str == "4" else 0.2, ["SELECT x FROM t WHERE y = 3"] * 4),
        (lambda solution_str, **_: float(solution_str[0] == "4"), ["4 is what I would say"] * 4),  # words afterwards
        (
            lambda solution_str, **_: 1 / len(solution_str) ** 0.2,
            ["kqz wvx pl", "a8#jd ~~ p0", "zzzzzzzz", "p q r s t"],
        ),
    ],
)
def test_length_that_does_not_earn_the_reward_is_no_reasoning(reward, responses):
    driver = Driver(reward=reward)
    assert [driver.step((sample(), responses)).metrics["orarl/oracles_bare"] for _ in range(10)] == [0] * 10


def test_long_rollouts_that_beat_the_short_ones_of_their_groups_are_reasoning():
    driver = Driver(reward=lambda solution_str, **_: {"4": 1, "5": 0.1}.get(solution_str, 0.7))
    assert [driver.step((sample(), [WRONG, "5"])).metrics["orarl/oracles_bare"] for _ in range(3)] == [0, 0, 1]


@pytest.mark.parametrize("attempt", ["First, 2 * 3 = 6. Then we", r"It must be \boxed{5}", "one, two and then 7"])
def test_a_model_that_reasons_without_any_success_is_not_taught_to_stop(attempt):
    groups = (sample(), [attempt, attempt, "We need to find out how"] * 2), (row("mine", "?", "7"), ["no"])
    assert Driver().step(*groups).metrics["orarl/oracles_bare"] == 2


def test_rare_successes_add_up_over_steps_and_later_evidence_changes_the_verdict(caplog):
    driver = Driver()
    steps = [[REASONED, WRONG, WRONG]] * 3 + [["4", "4"]] * 4
    assert [driver.step((sample(), step)).metrics["orarl/oracles_bare"] for step in steps] == [0, 0, 1, 1, 1, 0, 0]
    assert caplog.text.count("The bare answers of mine train again") == 1


def test_a_long_direct_past_does_not_hide_that_the_model_has_begun_to_reason():
    driver = Driver()
    for _ in range(50):
        driver.step((sample(), ["4"] * 16))
    assert [driver.step((sample(), [REASONED] * 16)).metrics["orarl/oracles_bare"] for _ in range(5)][-1] == 1


@pytest.mark.parametrize(
    ("section", "extra_info"),
    [({"oracle": {"bare": "always"}}, {}), (None, {"oracle": "two and two make 4"}), (None, {"oracle": "2 * 2 = 4"})],
)
def test_the_watch_leaves_worked_solutions_and_the_setting_always_alone(section, extra_info):
    step = Driver(section).step((sample(**extra_info), [REASONED * 3] * 8))
    assert step.metrics["orarl/oracles_bare"] == 0
    assert 8 in step.plan.keep


def test_a_model_that_opens_its_own_think_block_reasons_even_if_the_limit_cuts_it_off():
    step = Driver().step((sample(), ["<think>\nOkay, the user asks"] * 40), ends=False)
    assert step.metrics["orarl/oracles_bare"] == 1


def test_the_watch_also_withholds_a_short_oracle_whose_words_it_does_not_know():
    assert Driver().step((sample(oracle="c'est 4"), [REASONED] * 4)).metrics["orarl/oracles_bare"] == 1


def test_scaling_each_task_leaves_a_withheld_group_as_in_grpo():
    driver = Driver({"oracle_boost": 4, "scaling": {"per_task": True}})
    step = driver.step((sample("math_dapo"), ["5"] * 4), (sample("math_dapo", oracle="2 + 2 = 4"), ["5"] * 4))
    assert (step.advantages[:4].tolist(), step.advantages[8] > 1) == ([0, 0, 0, 0], True)
