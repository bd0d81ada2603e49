"""`orarl recipes`, and several presets on one command line."""

import pytest

from orarl.cli.main import main
from orarl.integrations.launch.shipped import mend_arguments
from tests.conftest import ROOT

THINKING = "+data.apply_chat_template_kwargs.enable_thinking=1"
NAMES = [path.relative_to(ROOT / "recipes").with_suffix("").as_posix() for path in ROOT.glob("recipes/**/*.yaml")]


def test_every_recipe_is_listed_with_a_sentence_and_can_be_printed_and_copied(tmp_path, capsys):
    assert main(["recipes"]) == 0
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)
    for name in NAMES:
        text = (ROOT / f"recipes/{name}.yaml").read_text()
        assert text.startswith(f"# {listed[name][:20]}")
        assert (main(["recipes", name]), capsys.readouterr().out) == (0, text)
        assert main(["recipes", f"{name}.yaml", "--out", str(tmp_path / name)]) == 0
        assert (tmp_path / name / f"{name.rpartition('/')[2]}.yaml").read_text() == text
        assert ("+orarl=cpu" in capsys.readouterr().out.partition("After editing, run: ")[2]) == ("+orarl=cpu" in text)


def test_a_copy_brings_what_it_builds_on_and_overwrites_nothing(tmp_path, capsys):
    out = "--out", str(tmp_path)
    assert main(["recipes", "temporal_grounding", *out]) == 0
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["paper", "temporal_grounding"]
    (tmp_path / "paper.yaml").write_text("mine")
    assert (main(["recipes", "seven_tasks", *out]), main(["recipes", "paper", *out])) == (0, 1)
    assert (tmp_path / "paper.yaml").read_text() == "mine"
    assert main(["recipes", "temporal"]) == 1
    assert "Did you mean temporal_grounding" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "joined"),
    [
        ("+orarl=tasks a=1 +orarl=cpu", "+orarl=[tasks,cpu] a=1"),
        ("a=1 +orarl=[cpu,auto] +orarl=cpu +orarl=[]", "a=1 +orarl=[cpu,auto]"),
        ("+orarl=tasks a=1", "+orarl=tasks a=1"),
        (f"-cn paper {THINKING}", f"-cn paper +{THINKING}"),
        (f"--config-name=mine {THINKING}", f"--config-name=mine {THINKING}"),
        ("-m +orarl=auto,sft +orarl=cpu", "-m +orarl=auto,sft +orarl=cpu"),  # In a sweep, a comma separates runs.
    ],
)
def test_presets_on_one_command_line_become_one_list(typed, joined):
    assert mend_arguments(typed.split()) == joined.split()
