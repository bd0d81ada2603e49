"""Annotations as oracle rollouts (OraRL), as a plugin for verl.

Only the names below are public. They load on first use, because every process that imports verl imports this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orarl.algorithm.correction import PostSelectionReference as PostSelectionReference
    from orarl.algorithm.plan import plan_step as plan_step
    from orarl.config import CorrectionConfig as CorrectionConfig
    from orarl.config import OraRLConfig as OraRLConfig
    from orarl.errors import OraRLError as OraRLError
    from orarl.losses.opd import sampled_token_opd_loss as sampled_token_opd_loss
    from orarl.losses.reductions import distributed_masked_mean as distributed_masked_mean
    from orarl.losses.reductions import distributed_mean_max_min_std as distributed_mean_max_min_std
    from orarl.losses.reductions import masked_mean as masked_mean
    from orarl.losses.softmax import response_token_logps as response_token_logps
    from orarl.tasks.registry import compute_score as compute_score
    from orarl.tasks.registry import oracle_text as oracle_text
    from orarl.tasks.registry import register_task as register_task
    from orarl.training.post_selection import apply_post_selection_correction as apply_post_selection_correction
    from orarl.training.post_selection import capture_pre_selection_references as capture_pre_selection_references
    from orarl.training.post_selection import correct_post_selection_group as correct_post_selection_group

_MODULE_OF = {
    "CorrectionConfig": "config",
    "OraRLConfig": "config",
    "OraRLError": "errors",
    "PostSelectionReference": "algorithm.correction",
    "apply_post_selection_correction": "training.post_selection",
    "capture_pre_selection_references": "training.post_selection",
    "compute_score": "tasks.registry",
    "correct_post_selection_group": "training.post_selection",
    "distributed_masked_mean": "losses.reductions",
    "distributed_mean_max_min_std": "losses.reductions",
    "masked_mean": "losses.reductions",
    "oracle_text": "tasks.registry",
    "plan_step": "algorithm.plan",
    "register_task": "tasks.registry",
    "response_token_logps": "losses.softmax",
    "sampled_token_opd_loss": "losses.opd",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'orarl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"orarl.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
