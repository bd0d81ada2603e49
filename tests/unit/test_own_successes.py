"""The model's own successes as oracles, and the files that carry them and the watch over a resume."""

import io
import subprocess
import sys
from types import SimpleNamespace

import pyarrow.parquet
import pytest
from PIL import Image

from orarl import OraRLError
from orarl.oracles.oracle import Fault
from orarl.oracles.successes import SuccessStore, identify_prompt
from orarl.training.imitation.checkpoints import Checkpoints
from orarl.training.oracle_memory import SUCCESSES_FILE, WATCH_FILE
from tests.conftest import ROOT
from tests.stepping import Driver, make_run
from tests.verl_data import row

OWN = {"oracle": {"own_successes": True}}
MATHS, FAILED = row("math_dapo", "2 + 2?", "4"), ["5", "6", "7"]
STORED = ROOT / "tests/release/stored_later/oracle_memory_1"


def test_the_latest_success_trains_only_when_a_later_group_fails():
    driver = Driver(OWN)
    assert driver.step((MATHS, ["first 4", "5", "6"])).metrics["orarl/oracles_own"] == 0
    succeeded = driver.step((MATHS, ["5", "second 4", "6"]))
    assert (succeeded.metrics["orarl/oracles_own"], succeeded.plan.keep.tolist()) == (0, [0, 1, 2])
    assert driver.build(MATHS).oracle.source.text == "second 4"
    failed = driver.step((MATHS, FAILED))
    assert (failed.metrics["orarl/oracles_own"], failed.metrics["orarl/oracles_bare"]) == (1, 1)
    assert failed.advantages[3] > 0
    assert driver.build(row("math_dapo", "1 + 3?", "4")).oracle.fault is Fault.BARE


def test_it_replaces_an_oracle_that_is_too_long_but_none_that_the_reward_function_may_accept():
    oracles = "1 + " * 50 + "4", "2 + 2 is 5", "2 + 2 is 4"
    driver, samples = Driver(OWN), [row("mine", "?", "4", oracle=text) for text in (*oracles, oracles[2])]
    driver.step(*[(sample, ["my 4", "5", "6"]) for sample in samples])
    assert [driver.build(sample).oracle.source.text for sample in samples[:3]] == ["my 4", *oracles[1:]]


def test_the_data_s_oracle_returns_when_a_resumed_run_no_longer_withholds_it(tmp_path):
    remembering_driver().memory.save(tmp_path)
    resumed = Driver({"oracle": {"own_successes": True, "bare": "always"}})
    resumed.memory.load(tmp_path)
    assert resumed.build(MATHS).oracle.source.text == "Answer: 4"


def test_a_response_that_the_limit_cut_off_is_not_kept():
    driver = Driver(OWN)
    assert driver.step((MATHS, ["cut at 4", "5", "6"]), ends=False).metrics["orarl/successes_stored"] == 0


@pytest.mark.parametrize("later_score", [0, 0.9])
def test_a_success_that_no_longer_earns_the_full_score_is_dropped(later_score):
    scores = {"so 4": 1}
    driver = Driver(OWN, reward=lambda solution_str, **_: scores.get(solution_str, 0))
    driver.step((MATHS, ["so 4", "5", "6"]))
    scores["so 4"] = later_score
    step = driver.step((MATHS, FAILED))
    assert (step.metrics["orarl/oracles_own"], step.metrics["orarl/successes_stored"]) == (0, 0)


def test_a_success_that_could_not_be_scored_is_kept():
    driver = Driver(OWN)
    driver.step((MATHS, ["so 4", "5", "6"]))
    step = driver.step((MATHS, FAILED), loses_oracles=True)
    assert (step.metrics["orarl/oracles_own"], step.metrics["orarl/successes_stored"]) == (0, 1)


def test_saving_and_loading_take_little_memory_beside_the_store(tmp_path):
    program = f"""
import numpy as np, pyarrow as pa
from orarl.oracles.successes import SuccessStore
store, resumed = SuccessStore(10**7), SuccessStore(10**7)
for number in range(10**4):
    store.put(str(number).encode(), np.arange(number, number + 900))
store.save("{tmp_path}/store"), resumed.load("{tmp_path}/store")
print(len(resumed), resumed.get(b"9999")[-1], pa.default_memory_pool().max_memory())
"""
    count, token, peak = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert (count, token) == (10**4, 10898)
    assert peak < 20e6  # The store has 40 MB.


def test_the_store_is_bounded_and_forgets_the_oldest_success():
    store = SuccessStore(most_tokens=3 * 1096)
    for key in (b"a", b"b", b"c", b"a", b"d"):
        store.put(key, [7] * 1000)
    assert [store.get(key) is not None for key in (b"a", b"b", b"c", b"d")] == [True, False, True, True]
    store.put(b"e", [7] * 5000)
    assert (len(store), store.forgotten) == (0, 5)


def test_prompts_with_the_same_words_are_told_apart_by_their_images():
    def identify(colour):
        file = io.BytesIO()
        Image.new("RGB", (2, 2), colour).save(file, "PNG")
        content = [{"type": "image", "image": Image.open(file)}, {"type": "text", "text": "Find x."}]
        return identify_prompt(MATHS | {"raw_prompt": [{"role": "user", "content": content}]}, "4")

    assert identify("red") == identify("red") != identify("blue")


def remembering_driver():
    driver = Driver(OWN)
    driver.step((MATHS, ["so 4", "5", "6"]), (row("mine", "?", "4"), ["after thinking, 4"] * 3))
    return driver


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_resumed_run_has_the_successes_and_the_watch_s_verdict(tmp_path, is_stored):
    remembering_driver().memory.save(tmp_path)
    resumed = Driver(OWN)
    resumed.memory.load(STORED if is_stored else tmp_path)
    assert resumed.build(MATHS).oracle.source.text == "so 4"
    assert resumed.build(row("mine", "Another?", "4")).oracle.fault is Fault.BARE


def test_a_checkpoint_without_the_files_resumes_with_nothing(tmp_path):
    driver = Driver(OWN)
    driver.memory.load(tmp_path)
    assert driver.build(MATHS).oracle.fault is Fault.BARE


@pytest.mark.parametrize("name", [SUCCESSES_FILE, WATCH_FILE])
def test_a_damaged_file_is_named(tmp_path, name):
    remembering_driver().memory.save(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:20])
    with pytest.raises(OraRLError, match=f"Cannot read .*{name}.*Remove that file"):
        Driver(OWN).memory.load(tmp_path)


def test_a_later_format_is_refused(tmp_path):
    remembering_driver().memory.save(tmp_path)
    table = pyarrow.parquet.read_table(tmp_path / SUCCESSES_FILE).replace_schema_metadata({"orarl_format": "2"})
    pyarrow.parquet.write_table(table, tmp_path / SUCCESSES_FILE)
    with pytest.raises(OraRLError, match="has orarl_format 2, but this orarl reads 1"):
        Driver(OWN).memory.load(tmp_path)


def test_a_checkpoint_that_has_lost_one_of_its_files_is_refused(tmp_path):
    host = SimpleNamespace(facts=SimpleNamespace(folder=tmp_path, record=SimpleNamespace(save=lambda path: None)))
    actor = tmp_path / "global_step_1/actor"
    with Checkpoints(make_run(OWN, memory=remembering_driver().memory), host).saving_step(actor):
        pass
    Checkpoints(resumed := make_run(OWN), host).resume_step(actor)
    assert resumed.memory.withholds("mine")
    (actor / WATCH_FILE).unlink()
    with pytest.raises(OraRLError, match=f"lacks {WATCH_FILE}, which the run saved there"):
        Checkpoints(make_run(OWN), host).resume_step(actor)
