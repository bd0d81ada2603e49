"""verl's real config, composed as its command line would."""

import re
import shlex

from hydra import compose, initialize_config_module

from tests.conftest import ROOT

PRESETS = ["anchored", "auto", "cpu", "fast", "naive", "no_correction", "no_pruning", "opd", "paper"]
PRESETS += ["rehearsal", "sft", "tasks"]


def verl_config(*overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(overrides))


def launch_arguments(recipe):
    """The trainer's arguments in the launch line of a recipe's header."""
    header = (ROOT / f"recipes/{recipe}.yaml").read_text()
    [line] = re.findall(r"(?:python -m verl\.trainer\.main_ppo|orarl submit .* --) (.*) \[KEY=VALUE \.\.\.\]", header)
    return shlex.split(line)
