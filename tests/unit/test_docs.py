"""The manual agrees with the code, and its links resolve."""

import re

import numpy as np
import pytest
import torch
import yaml

import orarl
from orarl.algorithm.groups import Groups
from orarl.algorithm.plan import describe_groups
from orarl.config import KEYS
from orarl.tasks.registry import BUILT_IN, TASKS
from orarl.toolkit.check.audit import FIXES
from orarl.toolkit.prepare.layouts import LAYOUTS
from tests.conftest import ROOT
from tests.release.surface import command_parsers, settings_by_key

PAGES = sorted(ROOT.glob("docs/*.md"))
MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES]
CONFIGS = sorted([*ROOT.glob("recipes/**/*.yaml"), *ROOT.glob("configs/**/*.yaml")])
SOURCES = sorted(ROOT.glob("orarl/**/*.py"))

PAGE_OF_COMMAND = {
    "orarl demo": "guide.md",
    "orarl recipes": "reference.md",
    "orarl submit": "guide.md",
    "orarl data prepare": "data.md",
    "orarl data check": "check.md",
    "orarl doctor": "check.md",
    "orarl teacher generate": "objective.md",
    "orarl compare": "evaluation.md",
    "orarl report": "evaluation.md",
    "orarl eval": "evaluation.md",
    "orarl export": "evaluation.md",
}
# The reference lists the metrics of these sections without their prefix. The longer of two prefixes comes first.
SECTION_OF_PREFIX = {
    "orarl/post_selection_": "Metrics of the correction",
    "orarl/": "Metrics of the plan",
    "imitation/": "Metrics of imitation",
    "groups/": "Metrics of groups",
    "": "Metrics of the objective",
}


def read(path):
    return path.read_text(encoding="utf-8")


def page(name):
    return read(ROOT / "docs" / name)


def section(name, heading):
    """Return a page's text from a heading to the next heading of any level."""
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", page(name), re.MULTILINE | re.DOTALL)[1]


def anchors(path):
    """Return the anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", read(path), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def resolves(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


def example_answers():
    return dict(re.findall(r"^\| `(\w+)` \| `(.*?)`", section("oracles.md", "The built-in tasks"), re.MULTILINE))


def test_the_readme_ends_with_a_table_of_its_pages():
    table = read(ROOT / "README.md").strip().rpartition("\n\n")[2]
    assert sorted(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", table, re.MULTILINE)) == [path.name for path in PAGES]


@pytest.mark.parametrize("source", MANUAL, ids=lambda path: path.name)
def test_links_lead_to_a_file_and_a_heading(source):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(source))
    assert [link for link in links if not resolves(source.parent / (link[0] or source.name), link[1])] == []


def test_pages_that_messages_and_comments_name_exist():
    others = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/*.sh")]
    mentions = [
        (path.relative_to(ROOT), name, anchor)
        for path in (*SOURCES, *ROOT.glob("orarl/**/*.html"), *CONFIGS, *others)
        for name, anchor in re.findall(r"\b(docs/\w+\.\w+)(?:#([\w-]+))?", read(path))
    ]
    assert len(mentions) > 5
    assert [(path, name, anchor) for path, name, anchor in mentions if not resolves(ROOT / name, anchor)] == []


def test_the_reference_lists_exactly_the_settings_with_their_defaults():
    settings = page("reference.md").partition("\n## Settings\n")[2].partition("\n## Presets\n")[0]
    listed = dict(re.findall(r"^\| `([\w.]+)` \| `?([^|`]+?)`? \|", settings, re.MULTILINE))
    assert sorted(listed) == sorted(KEYS)
    defaults = settings_by_key(None)
    for key in set(KEYS) - {"opd.task_weight"}:  # its default depends on the loss and the estimator
        assert yaml.safe_load(listed[key]) == defaults[key], key


@pytest.mark.parametrize(("folder", "heading"), [("configs/orarl", "Presets"), ("recipes", "Recipes")])
def test_every_preset_and_recipe_is_listed(folder, heading):
    names = [path.stem for path in (ROOT / folder).glob("*.yaml")]
    assert len(names) > 5
    assert [name for name in names if f"`{name}`" not in section("reference.md", heading)] == []


def test_every_command_is_on_its_page_with_all_its_flags():
    parsers = command_parsers()
    commands = {name for name in parsers if not any(other.startswith(f"{name} ") for other in parsers)}
    assert commands == set(PAGE_OF_COMMAND)
    for command, name in PAGE_OF_COMMAND.items():
        flags = set(re.findall(r"^  (--[a-z-]+)", parsers[command].format_help(), re.MULTILINE))
        assert command in page(name)
        assert flags - set(re.findall(r"--[a-z-]+", page(name))) == set(), command


def test_every_public_name_fault_and_layout_is_listed():
    assert [name for name in orarl.__all__ if f"`{name}" not in page("method.md")] == []
    assert [name for name in FIXES if f"`{name}`" not in page("check.md")] == []
    assert [name for name in LAYOUTS if f"`{name}`" not in page("data.md")] == []


def test_every_metric_of_training_is_listed_in_its_section():
    rewards = np.linspace(0, 1, 5)
    group_ids = np.zeros(5, int)
    is_oracle = rewards == 1
    plan = orarl.plan_step(rewards, group_ids, is_oracle, orarl.OraRLConfig())
    _, statistics = orarl.sampled_token_opd_loss(-torch.ones(1, 2), -torch.ones(1, 2))
    names = {*plan.metrics, *describe_groups(Groups.from_rows(group_ids, is_oracle), rewards, plan)}
    names |= {f"opd/{name}" for name in statistics}
    for path in SOURCES:
        names |= set(
            re.findall(r'"((?:orarl|groups|imitation|opd|anchor|offline|teacher|guards|speed)/\w+)"', read(path))
        )
    assert len(names) > 60
    for name in names:
        prefix = next(prefix for prefix in SECTION_OF_PREFIX if name.startswith(prefix))
        assert f"`{name.removeprefix(prefix)}`" in section("reference.md", SECTION_OF_PREFIX[prefix]), name


def test_every_metric_of_a_task_is_listed():
    answers = example_answers()
    for name in BUILT_IN:
        measures = TASKS[name].measure("", TASKS[name].parse(answers[name], {}))
        assert [measure for measure in measures if f"`{measure}`" not in page("evaluation.md")] == []


def test_the_example_answer_of_each_task_scores_one():
    scores = {
        name: orarl.compute_score(name, f"<answer>{text}</answer>", text)["score"]
        for name, text in example_answers().items()
    }
    assert scores == dict.fromkeys(BUILT_IN, 1)


@pytest.mark.parametrize(
    "example", re.findall(r"```python\n(.*?)```", page("oracles.md") + page("method.md"), re.DOTALL), ids=len
)
def test_the_examples_hold(example, monkeypatch):
    assert "assert " in example
    monkeypatch.setattr("orarl.tasks.registry.TASKS", dict(TASKS))
    exec(example, {})
