"""Finds the presets and the recipes that come with the package. It imports nothing heavy."""

import itertools
from collections.abc import Sequence
from pathlib import Path

_PRESET = "+orarl="
_THINKING = "+data.apply_chat_template_kwargs.enable_thinking="
_PACKAGE = Path(__file__).parents[2]  # `orarl.__file__` is None beside a clone of that name.
# A wheel has these folders inside the package. A checkout, which shadows it in its own folder, has them beside it.
_PARENT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
PRESETS, RECIPES = _PARENT / "configs", _PARENT / "recipes"


def has_config(folder: Path | str, name: str) -> bool:
    return Path(folder, f"{name.removesuffix('.yaml')}.yaml").is_file()


def mend_arguments(arguments: Sequence[str], config_name: str = "") -> list[str]:
    """Rewrite what Hydra would refuse only because of our presets and recipes. Other commands stay as they are."""
    words = [part for word in arguments for part in word.split("=", 1)]
    names = [config_name, *(name for flag, name in itertools.pairwise(words) if flag in ("--config-name", "-cn"))]
    if any(has_config(RECIPES, name) for name in names):  # Some recipes have this key, and `+` refuses one that exists.
        arguments = [f"+{word}" if word.startswith(_THINKING) else word for word in arguments]
    return _join_presets(arguments)


def _join_presets(arguments: Sequence[str]) -> list[str]:
    """Turn `+orarl=tasks a=1 +orarl=[cpu,auto]` into `+orarl=[tasks,cpu,auto] a=1`. Hydra takes one for each group."""
    places = [place for place, word in enumerate(arguments) if word.startswith(_PRESET)]
    if len(places) < 2 or {"-m", "--multirun"} & set(arguments):
        return list(arguments)
    values = (arguments[place].removeprefix(_PRESET).strip("[]") for place in places)
    names = dict.fromkeys(name.strip() for value in values for name in value.split(",") if name.strip())
    joined = [word for place, word in enumerate(arguments) if place not in places[1:]]
    joined[places[0]] = f"{_PRESET}[{','.join(names)}]"
    return joined
