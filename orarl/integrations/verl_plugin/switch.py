"""Tells whether this verl can run the plugin, and what a run's config asks for. It imports nothing heavy."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from orarl.errors import OraRLError

ESTIMATOR = "orarl"
OPD_LOSS = "opd"
ORACLE_LOOP = "orarl_oracle"
DIALOGUE_LOOP = "orarl_dialogue"
SINGLE_TURN_LOOP = "single_turn_agent"
SUPPORTED_VERSION = "0.9.1"
LOWEST_TEMPERATURE = 1e-8  # verl divides the student's logits by no less

# Workers get only `actor_rollout_ref` of the config, so the trainer puts there what else they need.
TEACHER_KEY, SPEED_KEY, KL_KEY = "orarl_teacher", "orarl_speed", "orarl_has_reference"
FSDP_ENGINES = ("fsdp", "fsdp2")
LOSSES_BY_MICRO_BATCH = ("clip_cov", "kl_cov")
# Under this key of its output's `multi_modal_data`, our agent loop hands on a row's finished `multi_modal_inputs`.
ROW_INPUTS = "orarl_row_inputs"
GROUP_COLUMN = "orarl_group"  # the column that holds each prompt's `rollout.loops.Group`
CLIP_MARK = "orarl_clip"  # This is `orarl.samples.media.CLIP_MARK`, whose module is too heavy to import here.
# A request whose id starts with this mark is told, in a further field, how long its prompt was in the sampler.
REQUEST_MARK, PROMPT_LENGTH = "orarl-", "orarl_prompt_length"
SEQUENCE_RANKS = "ulysses_sequence_parallel_size"
_ENTRY = "orarl.integrations.verl_plugin.entry"


def is_selected(config: Any) -> bool:
    """Return whether the run needs our trainers: for the estimator, the loss, the objective or the fast paths."""
    section = config.algorithm.get("orarl")
    has_section = isinstance(section, Mapping) and any(name in section for name in _trainer_sections())
    return uses_oracles(config) or uses_opd_loss(config) or has_section


def uses_oracles(config: Any) -> bool:
    return bool(config.algorithm.adv_estimator == ESTIMATOR)


def uses_opd_loss(config: Any) -> bool:
    policy_loss = config.actor_rollout_ref.actor.get("policy_loss") or {}
    return bool(policy_loss.get("loss_mode") == OPD_LOSS)


def sequence_ranks(role: Any) -> dict[str, int]:
    """Return how many ranks share a sequence, under each of the two keys of an actor or a reference that say so."""
    sections = {SEQUENCE_RANKS: role, f"fsdp_config.{SEQUENCE_RANKS}": role.get("fsdp_config") or {}}
    return {key: section.get(SEQUENCE_RANKS) or 1 for key, section in sections.items()}


def is_supported() -> bool:
    return re.fullmatch(rf"{re.escape(SUPPORTED_VERSION)}(\.post\d+)?(\+.*)?", _installed_version()) is not None


def require_supported() -> None:
    if not is_supported():
        raise OraRLError(
            f"orarl needs verl {SUPPORTED_VERSION}, but verl {_installed_version()} is installed. "
            f"Run: pip install 'verl[verl-core]=={SUPPORTED_VERSION}'"
        )


def require_loaded(arguments: Sequence[str]) -> None:
    """Stop a verl command that asks for the plugin where verl did not load it.

    Releases before 0.9 load no plugins, and would report an unknown estimator only after the first rollouts.
    """
    if "verl" not in sys.modules or _ENTRY in sys.modules:
        return
    asks = re.compile(
        rf"\+*algorithm\.adv_estimator=['\"]?{ESTIMATOR}['\"]?|\+orarl=.*|.*\.loss_mode=['\"]?{OPD_LOSS}['\"]?"
        rf"|\+*algorithm\.orarl\.({'|'.join(_trainer_sections())})[.=].*"
    )
    if any(map(asks.fullmatch, arguments)):
        require_supported()
        raise OraRLError(
            "verl did not load the orarl plugin. If VERL_USE_EXTERNAL_PLUGINS is set, unset it or add orarl to it. "
            f"Otherwise install orarl with pip, and see any error with: python -c 'import verl, {_ENTRY}'"
        )


def _trainer_sections() -> list[str]:
    from orarl.config import TRAINER_SECTIONS  # This would slow every `import verl`.

    return list(TRAINER_SECTIONS)


def _installed_version() -> str:
    return str(getattr(sys.modules.get("verl"), "__version__", "of an unknown version"))
