"""The manual against the code."""

import re

import numpy as np
import pytest
import yaml

import orarl
from orarl import OraRLConfig
from orarl.cli.main import main
from orarl.config import KEYS, read_settings
from orarl.data.audit import FIXES
from orarl.data.layouts.detection import LAYOUTS
from orarl.oracles.finding import OracleText
from orarl.oracles.oracle import Oracle
from orarl.tasks.registry import BUILT_IN, TASKS
from orarl.training.screening import Planner, Prompt
from tests.conftest import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_every_setting_and_public_name_is_listed():
    assert [key for key in KEYS if f"`{key}`" not in page("settings.md")] == []
    assert [name for name in orarl.__all__ if name not in page("api.md")] == []


@pytest.mark.parametrize(
    ("command", "name"),
    [("data prepare", "data.md"), ("data check", "check.md"), ("eval", "evaluation.md"), ("compare", "evaluation.md")],
)
def test_every_flag_is_on_its_page(command, name, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    assert len(flags) > 3
    assert {flag for flag in flags if flag not in page(name)} == set()


def test_every_metric_of_a_step_and_of_a_task_is_listed():
    prompts = [Prompt(Oracle("", OracleText("", ""), []))]
    rows = Planner(OraRLConfig()).screen(prompts, np.zeros(5, int), [False] * 4 + [True], np.linspace(0, 1, 5), 1)
    names = [name.partition("/")[2].removeprefix("post_selection_") for name in rows.plan().metrics]
    assert [name for name in names if f"`{name}`" not in page("metrics.md")] == []
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("orarl/**/*.py"))
    names = set(re.findall(r'"((?:opd|anchor|offline|teacher|guards|speed)/\w+)"', source))
    assert len(names) > 10
    assert {name for name in names if f"`{name}`" not in page("metrics.md")} == set()
    for task, truth in re.findall(r"^\| `(\w+)` \| `(.*?)`", page("tasks.md"), re.MULTILINE):
        measures = TASKS[task].measure("", TASKS[task].parse(truth, {}))
        assert [name for name in measures if f"`{name}`" not in page("evaluation.md")] == []


def test_the_listed_defaults_are_the_code_s():
    defaults = read_settings(None)
    sections = vars(defaults.objective) | {"": defaults.method, "oracle": defaults.oracle, "speed": defaults.speed}
    listed = dict(re.findall(r"^\| `([\w.]+)` \| `?([^|`]+?)`? \|.*\|$", page("settings.md"), re.MULTILINE))
    for key in set(KEYS) - {"opd.task_weight"}:
        section, _, name = key.rpartition(".")
        value = getattr(sections[section], name)
        assert yaml.safe_load(listed[key]) == (list(value) if isinstance(value, tuple) else value), key


def test_every_fault_and_layout_is_listed_and_each_family_s_example_scores_one():
    assert [name for name in FIXES if f"`{name}`" not in page("check.md")] == []
    assert [name for name in LAYOUTS if f"`{name}`" not in page("data.md")] == []
    answers = dict(re.findall(r"^\| `(\w+)` \| `(.*?)`", page("tasks.md"), re.MULTILINE))
    scores = {
        name: orarl.compute_score(name, f"<answer>{text}</answer>", text)["score"] for name, text in answers.items()
    }
    assert scores == dict.fromkeys(BUILT_IN, 1)


def test_links_lead_to_a_file_and_a_heading():
    for source in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text(encoding="utf-8")):
            target = source.parent / path if path else source
            assert target.exists(), (source.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                    source.name
                )


@pytest.mark.parametrize(
    "example",
    re.findall(r"```python\n(.*?)```", page("api.md") + page("tasks.md") + page("method.md"), re.DOTALL),
    ids=len,
)
def test_the_examples_hold(example, monkeypatch):
    assert "assert " in example
    monkeypatch.setattr("orarl.tasks.registry.TASKS", dict(TASKS))
    exec(example, {})
