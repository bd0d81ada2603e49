"""Finds the installed host. verl and EasyR1 both name their package `verl`, so an environment has one at most."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orarl.errors import MissingExtra, OraRLError


def require_verl(purpose: str) -> None:
    folder = _find_package()
    if folder is None:
        raise MissingExtra("verl", purpose)
    if _is_easyr1(folder):
        raise OraRLError(
            f"{purpose} needs verl, but the package `verl` in {folder} is EasyR1. Train it with `python -m "
            "orarl.easyr1`. Installing verl here would replace it, so give verl an environment of its own."
        )


def require_easyr1() -> None:
    folder = _find_package()
    if folder is None:
        raise OraRLError("EasyR1 is not installed. Run this in its checkout, or install it there: pip install -e .")
    if not _is_easyr1(folder):
        raise OraRLError(
            f"This launcher needs EasyR1, but the package `verl` in {folder} is verl itself. Use EasyR1's environment, "
            "or train here with: python -m verl.trainer.main_ppo algorithm.adv_estimator=orarl"
        )


@functools.cache
def load_verl_reward_function() -> Callable[..., Any]:
    """Return the reward function that verl uses when a run names none."""
    require_verl("Without --reward, scoring data that has none of orarl's tasks")
    from verl.utils.reward_score import default_compute_score

    return default_compute_score


def _find_package() -> Path | None:
    """Return the folder of the package `verl` without importing it. A checkout's top folder does not count."""
    spec = importlib.util.find_spec("verl")
    return Path(spec.origin).parent if spec is not None and spec.origin else None


def _is_easyr1(folder: Path) -> bool:
    return (folder / "trainer/main.py").exists() and not (folder / "trainer/main_ppo.py").exists()
