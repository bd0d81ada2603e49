"""How many rollouts each prompt gets, from what its earlier visits and its data source showed."""

import random

import pytest

from tests.stepping import Driver
from tests.verl_data import row

ADAPTIVE = {"sampling": {"adaptive": True}}
SOLVED, STUCK, VARIED = ["4", "4"], ["5", "6"], ["4", "5"]


def bare(question):
    return row("math_dapo", question, "4")


def worked(question):
    return row("math_dapo", question, "4", oracle="2 + 2 = 4")


def allot(driver, *samples, budget=8):
    prompts, counts = driver.allot(samples, budget)
    return [(prompt.text + "!" * prompt.has_returned, count) for prompt, count in zip(prompts, counts, strict=True)]


def test_a_first_visit_follows_the_oracle_and_then_the_source_s_results():
    driver = Driver(ADAPTIVE)
    assert allot(driver, worked("a"), bare("b")) == [("a", 2), ("b", 8)]
    driver.step((bare("c"), VARIED))
    assert allot(driver, bare("b"), row("numina_olympiads", "d", "4")) == [("b", 4), ("d", 8)]


def test_a_stuck_prompt_comes_back_once_and_gets_more_at_its_next_visit():
    driver = Driver(ADAPTIVE)
    driver.step((bare("stuck"), STUCK), (worked("led"), STUCK))
    assert allot(driver, worked("a"), worked("b")) == [("a", 2), ("b", 2), ("stuck!", 8)]
    assert allot(driver, bare("a")) == [("a", 8)]  # The budget has no room.
    assert allot(driver, bare("stuck"), worked("a"), worked("b")) == [("stuck", 16), ("a", 2), ("b", 2)]


def test_a_prompt_that_was_solved_twice_gets_one_rollout_until_it_fails():
    driver, counts = Driver(ADAPTIVE), []
    for responses in (SOLVED, SOLVED, ["4"], ["5"]):
        step = driver.step((bare("a"), responses))
        assert not step.plan.advantages.any()  # A group's only rollout has no baseline.
        counts.append(allot(driver, bare("a"))[0][1])
    assert counts == [4, 1, 1, 8]


def test_the_visits_outlive_a_checkpoint(tmp_path):
    driver, resumed = Driver(ADAPTIVE), Driver(ADAPTIVE)
    driver.step((bare("stuck"), STUCK), (bare("varied"), VARIED))
    driver.memory.save(tmp_path)
    resumed.memory.load(tmp_path)
    assert allot(resumed, bare("varied"), worked("a")) == [("varied", 4), ("a", 2), ("stuck!", 8)]


@pytest.mark.parametrize("budget", [1, 2, 5, 8])
def test_a_step_never_exceeds_its_budget_nor_leaves_a_prompt_without_a_rollout(budget):
    rng, driver = random.Random(budget), Driver(ADAPTIVE)
    samples = [rng.choice([bare, worked])(str(number)) for number in range(12)]
    for _ in range(20):
        counts = driver.allot(chosen := rng.sample(samples, 4), budget).rollouts
        assert (min(counts) >= 1, max(counts) <= 2 * budget, sum(counts) <= 4 * budget) == (True, True, True)
        driver.step(*((sample, rng.choice([SOLVED, STUCK, VARIED])) for sample in chosen))


def test_the_logged_score_weighs_each_prompt_alike():
    step, metrics = Driver(ADAPTIVE).step((bare("a"), ["4"]), (bare("b"), ["5"] * 7)), {"critic/score/mean": 1 / 8}
    step.screened.weigh_prompts_alike(metrics)
    assert metrics == pytest.approx({"critic/score/mean": 0.5})


def test_rows_without_weight_are_dropped_and_the_others_keep_their_advantages():
    groups = (worked("a"), STUCK), (worked("b"), SOLVED), (bare("c"), STUCK), (bare("d"), VARIED)
    section = {"oracle_boost": 4, "boost_weight": "shortfall"}
    whole, light = (Driver(section | {"drop_weightless": drops}).step(*groups) for drops in (False, True))
    assert (len(whole.plan.keep), light.plan.keep.tolist()) == (10, [2, 8, 9])
    assert light.plan.advantages.tolist() == whole.advantages[[2, 8, 9]].tolist()
    assert (light.metrics["orarl/weightless_rows"], light.metrics["orarl/kept_rows"]) == (7, 3)
    assert Driver({"drop_weightless": True}).step(groups[1]).plan.keep.tolist() == [0]  # A host needs one rollout.
