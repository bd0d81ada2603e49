"""Which runs a comparison has: first any sweep of the learning rate, and then each method's seeds at its best."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orarl.errors import OraRLError, suggest
from orarl.evaluation.comparison.methods import METHODS
from orarl.evaluation.comparison.trials import Trial
from orarl.integrations.launch.local_run import parse_overrides


@dataclass(frozen=True)
class Comparison:
    config_dir: str | None
    config_name: str | None
    overrides: Sequence[str]
    methods: Sequence[str]
    seeds: Sequence[int]
    rates: Sequence[float]

    def __post_init__(self) -> None:
        for method in self.methods:
            if method not in METHODS:
                raise OraRLError(f"No method is named {method!r}. {suggest(method, METHODS)}")
        if not all(0 <= seed < 2**31 - 1 for seed in self.seeds):
            raise OraRLError("--seeds must be whole numbers from 0 up, below 2^31 - 1.")
        if not all(0 < rate < float("inf") for rate in self.rates):
            raise OraRLError("--lrs must be numbers above 0.")
        parse_overrides(self.overrides)


class Schedule:
    def __init__(self, comparison: Comparison) -> None:
        """Raises for a setting that any of the methods would refuse."""
        from orarl.integrations.verl_plugin.startup.doctor import check_settings

        self._comparison = comparison
        configs = []
        for method in comparison.methods:
            try:
                overrides = [*comparison.overrides, *METHODS[method].overrides]
                configs.append(check_settings(comparison.config_dir, comparison.config_name, overrides))
            except OraRLError as error:
                raise OraRLError(f"With the method {method}, {error}") from None
        self._common = _common_overrides(configs[0])

    def sweep(self) -> list[Trial]:
        """On a seed of its own, so that no result is that of a run which was picked for being good."""
        rates, seed = self._comparison.rates, max(self._comparison.seeds) + 1
        return [self._trial(m, seed, rate, True) for m in self._comparison.methods for rate in rates if len(rates) > 1]

    def results(self, rates: dict[str, float | None]) -> list[Trial]:
        """Seed by seed, so that an interrupted comparison has some of each method."""
        return [
            self._trial(method, seed, rate, False) for seed in self._comparison.seeds for method, rate in rates.items()
        ]

    def _trial(self, method: str, seed: int, rate: float | None, is_sweep: bool) -> Trial:
        own = self._comparison
        recipe = ["--config-dir", own.config_dir] if own.config_dir else []
        recipe += ["--config-name", own.config_name] if own.config_name else []
        varied = [f"data.seed={seed}", f"actor_rollout_ref.rollout.seed={seed}"]
        varied += [] if rate is None else [f"actor_rollout_ref.actor.optim.lr={rate!r}"]
        return Trial(
            method, seed, rate, is_sweep, [*recipe, *own.overrides, *METHODS[method].overrides, *self._common, *varied]
        )


def _common_overrides(config: Any) -> list[str]:
    trainer = config.trainer
    if trainer.val_only:
        raise OraRLError("trainer.val_only trains nothing, so there would be nothing to compare.")
    loggers = [trainer.logger] if isinstance(trainer.logger, str) else list(trainer.logger)
    overrides = [f"trainer.logger=[{','.join(dict.fromkeys([*loggers, 'file']))}]", "trainer.val_before_train=true"]
    overrides.append("trainer.resume_mode=disable")  # verl would empty the log of the steps before
    return overrides + ["trainer.test_freq=1000000000"] * (trainer.test_freq <= 0)  # verl validates after the last
