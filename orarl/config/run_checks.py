"""The checks of a run's settings that are the same under every host."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orarl.config import PREFIX, TRAINER_SECTIONS, OraRLConfig, Settings, kept_per_group, trains_rollouts
from orarl.errors import OraRLError

logger = logging.getLogger(__name__)

ESTIMATOR = "orarl"

KL_NEEDS_OLD_PASS = "the KL penalty in the reward needs the log-probs before rows are chosen"


def check_estimator(estimator: str, section: Any) -> None:
    """Raise if our estimator is misspelt or overrides `+orarl=auto`. Warn of other idle keys in `algorithm.orarl`."""
    if estimator == ESTIMATOR:
        return
    if estimator.lower() == ESTIMATOR:
        raise OraRLError(f"Estimator names are in lower case: set algorithm.adv_estimator={ESTIMATOR}.")
    if not isinstance(section, Mapping):
        return
    oracle_switches = {
        "oracle_boost": section.get("oracle_boost"),
        "imitation.enable": _read(section, "imitation", "enable"),
        "sampling.adaptive": _read(section, "sampling", "adaptive"),
    }
    if asked := [f"{PREFIX}.{key}" for key, is_on in oracle_switches.items() if is_on]:
        raise OraRLError(
            f"algorithm.adv_estimator={estimator} would train without oracles, although {asked[0]} is set, "
            f"as by +orarl=auto. Replace it by algorithm.adv_estimator={ESTIMATOR}."
        )
    used = [*TRAINER_SECTIONS, "console"]  # Every preset sets the last, so that is no slip.
    if _read(section, "imitation", "share"):
        used += ["oracle", "reward_range"]
    if _read(section, "teacher", "template"):
        used.append("oracle")  # the template shows the teacher the oracle's text
    if idle := [f"{PREFIX}.{key}" for key in section if key not in used]:
        logger.warning("orarl: %s has no effect, because algorithm.adv_estimator is %s.", ", ".join(idle), estimator)


def _read(section: Mapping[str, Any], name: str, key: str) -> Any:
    return part.get(key) if isinstance(part := section.get(name), Mapping) else None


def refuse_problems(settings: Settings, host_problems: Iterable[str]) -> None:
    """Raise one error that lists every reason why the run cannot start, if there is any."""
    problems = list(host_problems)
    objective = settings.objective
    unused = {**objective.teacher_weights, "offline.weight": objective.offline.weight}
    unused |= {"scaling.per_task": objective.scaling.per_task, "guards.kl_every": objective.guards.kl_every}
    if settings.imitation.share == 1:
        problems += [
            f"Remove {PREFIX}.{key}: SFT trains on the oracles alone." for key, is_on in unused.items() if is_on
        ]
    elif settings.imitation.share and objective.opd.first:
        problems.append(f"{PREFIX}.opd.first cannot follow steps of SFT. Use {PREFIX}.imitation.enable in their place.")
    if problems:
        raise OraRLError("\n- ".join(["this run cannot start:", *problems]))


def why_old_pass_is_needed(epochs: int, prompts: int, prompts_per_update: int, has_kl_in_reward: bool) -> Iterator[str]:
    """Yield each reason why the update's own log-probs cannot stand in for those of the old policy."""
    if epochs > 1:
        yield f"a batch gets several updates (ppo_epochs={epochs})"
    if prompts_per_update < prompts:
        yield f"a batch gets several updates, each of {prompts_per_update} of its {prompts} prompts"
    if has_kl_in_reward:
        yield KL_NEEDS_OLD_PASS


def describe_kept_rows(method: OraRLConfig, prompts: int, rollouts: int, uses_oracles: bool) -> tuple[int, str]:
    """Return how many rows of a group train, and a clause for the log that says so."""
    if not trains_rollouts(method):
        return 1, f"each step trains on the oracles of {prompts} prompts, and samples nothing"
    kept = kept_per_group(method, rollouts) if uses_oracles else rollouts
    rows = f"{rollouts} rollout(s) and an oracle" if uses_oracles else f"{rollouts} rollout(s)"
    return kept, f"each of a step's {prompts} prompts gets {rows}, and {kept} of them train"
