"""Finds the presets and the recipes that come with the package. It imports nothing heavy."""

from collections.abc import Sequence
from pathlib import Path

_PRESET = "+orarl="
_PACKAGE = Path(__file__).parents[2]  # `orarl.__file__` is None beside a clone of that name.
# A wheel has these folders inside the package. A checkout, which shadows it in its own folder, has them beside it.
_PARENT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
PRESETS, RECIPES = _PARENT / "configs", _PARENT / "recipes"


def join_presets(arguments: Sequence[str]) -> list[str]:
    """Turn `+orarl=tasks a=1 +orarl=[cpu,auto]` into `+orarl=[tasks,cpu,auto] a=1`. Hydra takes one for each group."""
    places = [place for place, word in enumerate(arguments) if word.startswith(_PRESET)]
    if len(places) < 2 or {"-m", "--multirun"} & set(arguments):
        return list(arguments)
    values = (arguments[place].removeprefix(_PRESET).strip("[]") for place in places)
    names = dict.fromkeys(name.strip() for value in values for name in value.split(",") if name.strip())
    joined = [word for place, word in enumerate(arguments) if place not in places[1:]]
    joined[places[0]] = f"{_PRESET}[{','.join(names)}]"
    return joined
