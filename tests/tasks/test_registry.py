import os
import subprocess
import sys

import pytest

from orarl import OraRLError, compute_score, oracle_text, register_task
from orarl.tasks.registry import TASKS, find_family


@pytest.mark.parametrize(
    ("fields", "family"),
    [
        ({"task": "Temporal-Grounding"}, "temporal_grounding"),
        ({"task": "mine", "problem_type": "SOT", "question_type": "mc"}, "tracking"),
        ({"task_source": "spatio-temporal grounding"}, "spatial_temporal_grounding"),
        ({"scoring_family": "image_sequence_mc_answer_only"}, "video_qa"),
        ({"question_type": "object_rel_direction_medium"}, "spatial_intelligence"),
        ({"task_name": "spatial"}, "spatial_grounding"),
        ({"task": 3, "problem_type": "captioning"}, None),
    ],
)
def test_the_first_field_that_names_a_family_counts(fields, family):
    assert find_family(None, fields) == family


def test_a_data_source_may_be_an_alias_or_leave_the_family_to_extra_info():
    assert (
        oracle_text("multiple choice", "b")
        == oracle_text("nextqa", "b", {"problem_type": "mc"})
        == "<answer>B</answer>"
    )
    with pytest.raises(OraRLError, match="Did you mean temporal_grounding"):
        compute_score("temporal_groundng", "", "", {})


def test_a_registered_task_scores_and_writes_oracles(monkeypatch):
    monkeypatch.setitem(TASKS, "shout", None)  # removes the name again afterwards
    register_task("shout", score=lambda response, word: response == word.upper(), oracle=str.upper)
    assert oracle_text("shout", "hi", None) == "HI"
    assert [compute_score("shout", response, "hi", None)["score"] for response in ("HI", "hi")] == [1, 0]


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("import orarl; orarl.register_task('echo', score=str.__eq__, oracle=str)", "['hi', 'hi', 'hi', 'hi']"),
        ("raise ValueError('broken')", "entry point `echo = echoing` failed: ValueError('broken')"),
    ],
)
def test_an_installed_package_adds_its_tasks_before_any_thread_looks(tmp_path, code, output):
    (tmp_path / "echoing.py").write_text(f"import time; time.sleep(0.1); {code}")
    (package := tmp_path / "echoing-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: echoing\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[orarl.tasks]\necho = echoing\n")
    program = """
from concurrent.futures import ThreadPoolExecutor
from orarl import oracle_text
print(list(ThreadPoolExecutor(4).map(oracle_text, ["echo"] * 4, ["hi"] * 4)))
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert output in result.stdout + result.stderr
