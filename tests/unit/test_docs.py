"""The manual against the code."""

import re

import pytest

import orarl
from orarl import OraRLConfig, plan_step
from orarl.config import KEYS
from orarl.tasks.registry import TASKS
from tests.conftest import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_every_setting_public_name_and_metric_of_the_plan_is_listed():
    assert [key for key in KEYS if f"`{key}`" not in page("settings.md")] == []
    assert [name for name in orarl.__all__ if name not in page("api.md")] == []
    metrics = plan_step([0, 0.2, 0.4, 0.8, 1], [0] * 5, [False] * 4 + [True], OraRLConfig()).metrics
    names = [name.removeprefix("orarl/").removeprefix("post_selection_") for name in metrics]
    assert [name for name in names if f"`{name}`" not in page("metrics.md")] == []


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", page("api.md"), re.DOTALL), ids=len)
def test_the_examples_hold(example, monkeypatch):
    assert "assert " in example
    monkeypatch.setattr("orarl.tasks.registry.TASKS", dict(TASKS))
    exec(example, {})
