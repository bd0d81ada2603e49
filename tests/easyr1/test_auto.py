"""The settings of `+orarl=auto` under EasyR1, over a step, a checkpoint and a resumed step."""

from statistics import fmean, stdev

import pytest

from tests.easyr1.launching import ACTOR, SPIED, train
from tests.easyr1.test_scripted import OURS, REWARD, SELECTED, texts
from tests.plain_plan import plain_plan

SUCCESS = "9? Much thought gives 9"
FIRST = [SUCCESS, "5 as 2 + 3 = 5", "4 as 2 + 2 = 4", "0 as 1 - 1 = 0"]
SECOND = ["0 a", "0 b", "0 c", "0 d"]


def run_step(folder, responses, number):
    (folder / "reward.py").write_text(REWARD)
    auto = "oracle_boost=4", "boost_weight=shortfall", "oracle.own_successes=true", "sampling.adaptive=true"
    sizes = "worker.rollout.n=4", "data.max_prompt_length=40", f"{ACTOR}.micro_batch_size_per_device_for_experience=4"
    others = "worker.reward.reward_function=reward.py", "algorithm.disable_kl=true", f"trainer.max_steps={number}"
    arguments = *SPIED, SELECTED, *(f"{OURS}.{setting}" for setting in auto), *sizes, *others
    run = train(folder, [{"prompt": "Think.", "answer": "9"}], *arguments, script={"Think.": responses})
    return run, {texts(row)[1]: row["advantage"] for row in run.updates()[-1]}


def test_a_bare_answer_is_withheld_and_after_a_resume_the_model_s_own_success_takes_its_place(tmp_path):
    run, trained = run_step(tmp_path, FIRST, 1)
    scores = {text: int(text[0]) / 9 for text in FIRST}
    middle, spread = fmean(scores.values()), stdev(scores.values())
    assert trained == pytest.approx({text: (score - middle) / spread for text, score in scores.items()}, abs=1e-4)
    assert "sampling.adaptive has no effect, because EasyR1 samples a step in one call" in run.log

    run, trained = run_step(tmp_path, SECOND, 2)
    kept = plain_plan([0, 0, 0, 0, 1], [0] * 5, [False] * 4 + [True], oracle_boost=4, boost_weight="shortfall")
    assert trained == pytest.approx({[*SECOND, SUCCESS][row]: value for row, value in kept.items()}, abs=1e-5)
    assert (run.steps[2]["orarl/oracles_bare"], run.steps[2]["orarl/oracles_own"]) == (1, 1)
