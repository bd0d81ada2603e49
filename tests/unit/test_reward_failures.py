import math
import signal
import time

import numpy as np
import pytest
import torch

from orarl import OraRLError
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Fault, Oracle, call_in_this_process, score_oracles
from orarl.rewards.reward_function import RewardFunction
from orarl.training.rows import Prompt
from orarl.training.run import LostRollouts
from tests.verl_data import row

ORACLE = Oracle("sample 7", OracleText("4", "a test"), [5])


def score(function, count=1, **options):
    call = call_in_this_process(RewardFunction(function, **options))
    return score_oracles([row("mine", "?", "4")] * count, [ORACLE] * count, [0] * count, call)[-1]


def hang(**_):
    while True:
        try:
            time.sleep(60)
        except Exception:
            continue


@pytest.mark.parametrize("value", [None, math.nan, math.inf, "1.0", np.str_("1"), [1.0], {"score": None}, 10**400])
def test_anything_but_a_finite_number_rejects_the_oracle(value):
    oracle = score(lambda **_: value)
    assert oracle.fault is Fault.REJECTED
    assert "and a score must be a finite number" in str(oracle)


@pytest.mark.parametrize("value", [1, True, np.float32(1), np.bool_(True), torch.tensor(1.0), {"score": 1}])
def test_any_kind_of_number_is_a_score(value):
    assert score(lambda **_: value).score == 1


def test_a_hang_costs_one_oracle_and_three_in_a_row_stop_the_check():
    handler = signal.getsignal(signal.SIGALRM)
    assert "gave no score within 0.01 s (algorithm.orarl.time.reward_timeout)" in str(score(hang, timeout=0.01))
    with pytest.raises(OraRLError, match="3 times in a row"):
        score(hang, 3, timeout=0.01)
    assert (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)) == (handler, (0, 0))


def test_a_wrong_signature_is_told_from_an_error_within_the_function():
    def judge(response, answer):
        return 1

    with pytest.raises(OraRLError, match=r"judge\(response, answer\).*def judge\(data_source, solution_str, ground"):
        score(judge)
    assert "raised TypeError" in str(score(lambda **_: None + 1))


def test_lost_rollouts_are_counted_and_stop_a_run_only_if_many_go_on_failing(caplog):
    lost, prompts = LostRollouts(), [Prompt(ORACLE)] * 2
    counts = [lost.record(prompts, np.array([5, n]), [5, 5])["orarl/rollouts_lost"] for n in (0, 1, 3, 2, 2)]
    assert counts == [5, 4, 2, 3, 3]
    assert "3 of [sample 7]" in caplog.text
    with pytest.raises(OraRLError, match=r"over 20% did in each of the last 3 steps.*sample 7"):
        lost.record(prompts, np.array([5, 2]), [5, 5])
