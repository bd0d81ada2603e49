"""Lists a comparison's runs: first any sweep of the learning rate, then each method's seeds at its best rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orarl.errors import OraRLError, suggest
from orarl.evaluation.comparison.compared_methods import METHODS
from orarl.evaluation.comparison.trials import Trial
from orarl.integrations.launch.local_run import parse_overrides


@dataclass
class Schedule:
    config_dir: str | None
    config_name: str | None
    overrides: Sequence[str]
    methods: Sequence[str]
    seeds: Sequence[int]
    rates: Sequence[float]

    def __post_init__(self) -> None:
        """Raise for a setting that any of the methods would refuse."""
        from orarl.integrations.verl_plugin.startup.doctor import check_settings

        for method in self.methods:
            if method not in METHODS:
                raise OraRLError(f"No method is named {method!r}. {suggest(method, METHODS)}")
        if not all(0 <= seed < 2**31 - 1 for seed in self.seeds):
            raise OraRLError("--seeds must be whole numbers from 0 up, below 2^31 - 1.")
        if not all(0 < rate < float("inf") for rate in self.rates):
            raise OraRLError("--lrs must be numbers above 0.")
        parse_overrides(self.overrides)
        configs = []
        for method in self.methods:
            try:
                overrides = [*self.overrides, *METHODS[method].overrides]
                configs.append(check_settings(self.config_dir, self.config_name, overrides))
            except OraRLError as error:
                raise OraRLError(f"With the method {method}, {error}") from None
        self._common = _common_overrides(configs[0])

    def sweep(self) -> list[Trial]:
        """List the sweep's trials. They have their own seed, so that no result comes from a run picked as the best."""
        if len(self.rates) < 2:
            return []
        seed = max(self.seeds) + 1
        return [self._trial(method, seed, rate, is_sweep=True) for method in self.methods for rate in self.rates]

    def results(self, rates: dict[str, float | None]) -> list[Trial]:
        """List the trials that count, seed by seed, so that an interrupted comparison has some of each method."""
        return [self._trial(method, seed, rate) for seed in self.seeds for method, rate in rates.items()]

    def _trial(self, method: str, seed: int, rate: float | None, is_sweep: bool = False) -> Trial:
        arguments = ["--config-dir", self.config_dir] if self.config_dir else []
        if self.config_name:
            arguments += ["--config-name", self.config_name]
        arguments += [*self.overrides, *METHODS[method].overrides, *self._common]
        arguments += [f"data.seed={seed}", f"actor_rollout_ref.rollout.seed={seed}"]
        if rate is not None:
            arguments.append(f"actor_rollout_ref.actor.optim.lr={rate!r}")
        return Trial(method, seed, rate, is_sweep, arguments)


def _common_overrides(config: Any) -> list[str]:
    trainer = config.trainer
    if trainer.val_only:
        raise OraRLError("trainer.val_only trains nothing, so there would be nothing to compare.")
    loggers = [trainer.logger] if isinstance(trainer.logger, str) else list(trainer.logger)
    overrides = [f"trainer.logger=[{','.join(dict.fromkeys([*loggers, 'file']))}]", "trainer.val_before_train=true"]
    overrides.append("trainer.resume_mode=disable")  # On resuming, verl would empty the log of the earlier steps.
    if trainer.test_freq <= 0:
        overrides.append("trainer.test_freq=1000000000")  # With any frequency, verl validates after the last step.
    return overrides
