"""EasyR1's online filtering, in which an oracle saves a group whose rollouts all fail."""

import pytest
import torch

from tests.easyr1.launching import ACTOR, SPIED, train
from tests.easyr1.test_scripted import OURS, REWARD, SELECTED, assert_gradient, log_probs, texts
from tests.plain_plan import plain_plan
from tests.tiny_model import make_model

# Each prompt's oracle and rollouts. EasyR1 samples three prompts at a time, until three are kept.
GROUPS = {
    "Solved.": ("9 right", ["9 a", "9 b"]),
    "Failed.": ("9 right", ["0 a", "0 bb"]),
    "A wrong oracle.": ("0 wrong", ["0 a", "0 b"]),
    "Varied.": ("9 right", ["2 a", "7 bb"]),
    "An oracle that raises.": ("raise", ["0 a", "0 b"]),
    "Also failed.": ("8 nearly", ["0 c", "0 dd"]),
}


def test_a_failed_group_stays_only_for_its_oracle_and_a_solved_one_is_dropped(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    records = [{"prompt": prompt, "answer": oracle} for prompt, (oracle, _) in GROUPS.items()]
    sizes = "data.rollout_batch_size=3", f"{ACTOR}.global_batch_size=3", "worker.rollout.n=2"
    sizes += f"{ACTOR}.micro_batch_size_per_device_for_update=2", "data.max_prompt_length=40"
    sizes += (f"{ACTOR}.micro_batch_size_per_device_for_experience=2",)
    others = "worker.reward.reward_function=reward.py", "algorithm.disable_kl=true", f"{OURS}.oracle.bare=always"
    arguments = *SPIED, SELECTED, "algorithm.online_filtering=true", *sizes, *others
    run = train(tmp_path, records, *arguments, script={prompt: group[1] for prompt, group in GROUPS.items()})

    expected, model, [rows] = {}, make_model(), run.updates()
    for prompt in ("Failed.", "Varied.", "Also failed."):
        responses = [*GROUPS[prompt][1], GROUPS[prompt][0]]
        kept = plain_plan([int(text[0]) / 9 for text in responses], [0] * 3, [False, False, True])
        expected |= {(prompt, responses[number]): value for number, value in kept.items()}
    assert {texts(row): row["advantage"] for row in rows} == pytest.approx(expected, abs=1e-6)
    loss = torch.cat([-row["advantage"] * log_probs(model, row) for row in rows]).mean()
    assert_gradient(model, loss, *run.gradients())
    assert (run.steps[1]["orarl/groups_saved"], run.steps[1]["reward/overall"]) == pytest.approx((2, 27 / 9 / 12))
    assert "reward/orarl_filter" not in run.steps[1]
