"""The first stage's decisions, on scores that are written down. tests/e2e/test_imitation.py has the real trainers."""

import random
from types import SimpleNamespace

import pytest
from scipy.stats import ttest_1samp

from orarl import OraRLError
from orarl.config import TimeSettings
from orarl.training.imitation.checkpoints import FILE, Progress, Record
from orarl.training.imitation.evidence import Lookout, Source, hold_back, is_clearly_positive, judge
from orarl.training.imitation.schedule import Plateau, default_batch_size, default_rate
from orarl.training.run import ONLY_AT_THE_END, Clock, Pace


def source(before, after, **facts):
    """Of 40 held-back prompts, this many are solved before the stage, and this many afterwards."""
    before, after = ([float(number < count) for number in range(40)] for count in (before, after))
    return Source(list(range(40)), before, after=after, **facts)


@pytest.mark.parametrize(
    ("sources", "reason", "at_fault"),
    [
        ({"a": source(10, 10)}, "", []),
        ({"a": source(10, 9)}, "", []),
        ({"a": Source([0] * 6, [1, 1, 1, 1, 0, 0], after=[0, 0, 0, 0, 1, 1])}, "fell on the whole, through a", ["a"]),
        ({"a": source(10, 4), "b": source(0, 40)}, "the reward clearly fell on a", ["a"]),
        ({"a": source(30, 20, left_out_because="no oracle"), "b": source(0, 40)}, "clearly fell on a", ["b"]),
        ({"a": source(10, 20, is_bare=True)}, "", []),
        ({"a": source(10, 11, is_bare=True)}, "the bare answers of a did not clearly raise", []),
        ({"a": source(0, 10, is_bare=True, guess=0.25)}, "did not clearly beat the start and a guess on a", []),
        ({"a": source(0, 30, is_bare=True, guess=0.25)}, "", []),
        ({"a": Source([0, 1], [0, 0], after=[None, None])}, "no response could be scored", ["a"]),
    ],
)
def test_the_verdict(sources, reason, at_fault):
    verdict = judge(sources)
    assert (reason in verdict.reason, bool(verdict.reason), verdict.at_fault) == (True, bool(reason), at_fault)


@pytest.mark.parametrize(
    ("solved", "looks", "gives_up"),
    [([22], 1, False), ([5, 6], 2, True), ([0, 10, 20], 3, False), ([0, 10, 10], 3, True), ([8, 19], 2, False)],
    ids=["a rise", "a lasting fall", "a dip", "half a recovery", "one bad look"],
)
def test_the_stage_gives_up_only_on_a_fall_that_lasts_and_stops_looking_once_it_is_over(solved, looks, gives_up):
    lookout, seen = Lookout(), []
    for used in (number / 64 for number in range(1, 64)):
        if not lookout.gives_up and lookout.is_due({"a": source(20, 0, has_much_to_lose=True)}, used):
            lookout.observe({"a": source(20, solved[len(seen)])}, used)
            seen.append(used)
    assert (seen, lookout.gives_up) == ([1 / 32, 1 / 16, 1 / 8, 1 / 4][:looks], gives_up)
    assert not Lookout().is_due({"a": source(2, 0)}, 0.5)


def test_a_clear_rise_is_that_of_a_one_sided_t_test():
    rng = random.Random(0)
    for _ in range(100):
        gains = [rng.gauss(0.3, 1) for _ in range(rng.randrange(2, 40))]
        assert is_clearly_positive(gains) == (ttest_1samp(gains, 0, alternative="greater").pvalue < 0.05)


def test_each_source_holds_back_its_share_and_a_short_run_holds_back_less():
    sources = ["large"] * 9000 + ["middle"] * 800 + ["small"] * 5
    chosen = hold_back(sources, 10**6, 0)
    assert {name: len(set(numbers)) for name, numbers in chosen.items()} == {"large": 256, "middle": 50, "small": 5}
    assert all(sources[number] == name for name, numbers in chosen.items() for number in numbers)
    assert chosen == hold_back(sources, 10**6, 0) != hold_back(sources, 10**6, 1)
    assert len(hold_back(sources, 128, 0)["large"]) == 16


@pytest.mark.parametrize(
    ("layers", "width", "uses_lora", "rate"),
    [
        (30, 576, False, 2e-4),
        (32, 4096, False, 2e-5),
        (32, 4096, True, 2e-4),
        (80, 8192, False, 5e-6),
        (2, 64, True, 2e-3),
    ],
)
def test_the_rate_follows_the_model_s_size(layers, width, uses_lora, rate):
    text = SimpleNamespace(num_hidden_layers=layers, hidden_size=width)
    assert default_rate(SimpleNamespace(get_text_config=lambda: text), uses_lora) == pytest.approx(rate, rel=0.1)


def test_the_batch_follows_the_data_and_gives_every_rank_a_row():
    assert [default_batch_size(*case) for case in [(50, 1), (10_000, 1), (10**7, 1), (50, 64)]] == [16, 50, 256, 64]


def test_one_stall_lowers_the_rate_and_two_in_a_row_end_the_stage():
    plateau, seen = Plateau(), []
    for loss in (2.0, 1.99, 1.5, 1.6, 1.495):
        plateau.observe(loss)
        seen.append((round(1 / plateau.factor), plateau.is_reached))
    assert seen == [(1, False), (3, False), (3, False), (9, False), (27, True)]


def test_the_record_outlives_a_checkpoint_and_a_broken_one_is_named(tmp_path):
    record = Record("name", set_aside={"b": "why"}, progress=Progress(80, {"a": source(1, 2)}, Plateau(), rows=3))
    record.save(tmp_path)
    assert Record.load(tmp_path) == record
    (tmp_path / FILE).write_text('{"orarl_format": 1}')
    with pytest.raises(OraRLError, match=f"Cannot read .*{FILE}"):
        Record.load(tmp_path)


def test_a_run_ends_with_the_step_nearest_to_its_limit_and_validation_does_not_count(monkeypatch):
    now = SimpleNamespace(second=0)
    monkeypatch.setattr("orarl.training.run.time", SimpleNamespace(perf_counter=lambda: now.second))
    clock, pace, step, validated = Clock(TimeSettings(limit=100, validations=2)), Pace(1000, -1), 0, []
    clock.start()
    while step < pace.last_step:
        step, now.second = step + 1, now.second + 12
        pace = clock.end_step(step, pace)
        validated += [step] * (pace.validates_every != ONLY_AT_THE_END)
        with clock.paused():
            now.second += 500
    assert (step, clock.seconds, validated) == (8, 96, [5])
