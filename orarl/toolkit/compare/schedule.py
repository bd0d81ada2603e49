"""Lists a comparison's runs: first any sweep of the learning rate, then each method's seeds at its best rate."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from orarl.config import PREFIX, ImitationSettings, Settings, read_settings
from orarl.errors import OraRLError, suggest
from orarl.integrations.launch.local_run import parse_overrides, quote
from orarl.toolkit.compare.methods import LOSS, METHODS
from orarl.toolkit.compare.trials import Trial, fingerprint_files, fingerprint_inputs
from orarl.training.run import ONLY_AT_THE_END
from orarl.training.run_record import name_method

Rates = Mapping[str, float | None]  # These are the rates chosen for methods. None keeps that of the user's command.
_ENDLESS = 1_000_000  # steps and epochs, in a run that its time limit ends
_VALIDATIONS = 5  # in such a run, after the one at its start
# These settings tell the methods apart. Each method begins from their defaults, whatever the command has.
_OF_THE_METHOD = (
    *("method.advantages", "method.prune", "method.correct", "method.oracle_boost", "method.boost_weight"),
    *("method.drop_weightless", "imitation.enable", "imitation.share", "oracle.own_successes", "sampling.adaptive"),
)


@dataclass
class Schedule:
    config_dir: str | None
    config_name: str | None
    overrides: Sequence[str]
    methods: Sequence[str]  # Without any, GRPO is compared with the method of the overrides.
    seeds: Sequence[int]
    rates: Sequence[float]  # for the methods that have none of their own
    own_rates: Mapping[str, Sequence[float]] = field(default_factory=dict)
    test_files: Sequence[str] = ()  # If there are any, the trials that count are measured on them.
    sft_share: float = 0.5
    seconds: float | None = None  # Every run trains this long, and not for the same number of steps.

    def __post_init__(self) -> None:
        """Raise for a setting that any of the methods would refuse."""
        self._check_flags()
        if self.seconds is not None:  # The user's own number of validations comes later, and so wins.
            timing = f"++{PREFIX}.time.validations={_VALIDATIONS}", f"++{PREFIX}.time.limit={self.seconds!r}"
            self.overrides = [timing[0], *self.overrides, timing[1]]
        self._set_the_command_s_method_aside()
        self._method_overrides: dict[str, list[str]] = {}
        self._inputs: dict[str, dict[str, str]] = {}
        configs = []
        for method in self.methods:
            try:
                configs.append(self._check_method(method))
            except OraRLError as error:
                raise OraRLError(f"With the method {method}, {error}") from None
        self._common = _common_overrides(configs[0])
        if self.seconds is not None:
            self._common += _time_overrides(configs[0])

    def rounds(self) -> list[list[str]]:
        """Return the methods that need a rate, in two rounds. A method in the second needs its first stage's rate."""
        first_round = [METHODS[method].first_stage or method for method in self.methods]
        second_round = [method for method in self.methods if METHODS[method].first_stage]
        return [list(dict.fromkeys(first_round)), second_round]

    def rates_of(self, method: str) -> Sequence[float]:
        return self.own_rates.get(method, self.rates)

    def sweep(self, method: str, chosen: Rates) -> list[Trial]:
        """List a sweep's trials. They have their own seed, so that no result comes from a run picked as the best."""
        if len(self.rates_of(method)) < 2 or not _can_start(method, chosen):
            return []
        seed = max(self.seeds) + 1
        return [self._trial(method, seed, {**chosen, method: rate}, is_sweep=True) for rate in self.rates_of(method)]

    def results(self, chosen: Rates) -> list[Trial]:
        """List the trials that count, seed by seed, so that an interrupted comparison has some of each method."""
        methods = [method for method in self.methods if method in chosen and _can_start(method, chosen)]
        return [self._trial(method, seed, chosen, is_sweep=False) for seed in self.seeds for method in methods]

    def _check_flags(self) -> None:
        for method in (*self.methods, *self.own_rates):
            if method not in METHODS:
                raise OraRLError(f"No method is named {method!r}. {suggest(method, METHODS)}")
        if not all(0 <= seed < 2**31 - 1 for seed in self.seeds):
            raise OraRLError("--seeds must be whole numbers from 0 up, below 2^31 - 1.")
        if not all(0 < rate < float("inf") for rates in (self.rates, *self.own_rates.values()) for rate in rates):
            raise OraRLError("--lrs must be numbers above 0.")
        if not 0 < self.sft_share < 1:
            raise OraRLError(f"--sft-share must lie between 0 and 1, not {self.sft_share:g}.")
        if self.seconds is not None and not 0 < self.seconds < float("inf"):
            raise OraRLError(f"--seconds must be a number above 0, not {self.seconds:g}.")
        parse_overrides(self.overrides)

    def _set_the_command_s_method_aside(self) -> None:
        from orarl.integrations.verl_plugin.startup.doctor import read_config

        config = read_config(self.config_dir, self.config_name, self.overrides)
        given = read_settings(config.algorithm.get("orarl"))
        distils = attrgetter(LOSS)(config) == "opd"
        own = "opd" if distils else name_method(Settings(given.method, imitation=given.imitation), "orarl")
        self.methods = self.methods or ["grpo", own]
        if self.methods[-1] not in METHODS:
            raise OraRLError(f"The overrides have the method {self.methods[-1]}, which is not known. Add --methods.")
        defaults = {key: attrgetter(key)(Settings()) for key in _OF_THE_METHOD}
        changed = {key.removeprefix("method."): v for key, v in defaults.items() if attrgetter(key)(given) != v}
        self._resets = [f"++{PREFIX}.{key}={json.dumps(value)}" for key, value in changed.items()]
        if any("opd" in method for method in self.methods):  # Otherwise a teacher is a part of every method alike.
            self._resets += [f"{LOSS}=vanilla"] * distils
            self._resets += [f"++{PREFIX}.opd.{key}=null" for key in ("weight", "task_weight", "first")]
        self.notes = [f"Each method has its own {', '.join(changed)}, and not the command's."] if changed else []

    def _check_method(self, name: str) -> Any:
        """Note the overrides of the method, and return the method's config."""
        # These need Hydra and verl, which `orarl report` does without.
        from orarl.integrations.launch.presets import read_preset
        from orarl.integrations.verl_plugin.startup.doctor import check_settings

        method = METHODS[name]
        overrides = [*self._resets, *method.overrides]
        if method.preset:
            overrides += read_preset(method.preset)
        if method.first_stage:
            self._check_method(method.first_stage)  # Its sweep runs even if it is not among the methods.
            overrides.append(f"++{PREFIX}.imitation.share={self.sft_share!r}")
        self._method_overrides[name] = overrides
        config = check_settings(self.config_dir, self.config_name, [*self.overrides, *overrides])
        self._inputs[name] = fingerprint_inputs(config)
        if method.first_stage and self.seconds is None and config.trainer.total_training_steps is not None:
            ImitationSettings(share=self.sft_share).count_steps(config.trainer.total_training_steps)
        return config

    def _trial(self, method: str, seed: int, rates: Rates, is_sweep: bool) -> Trial:
        arguments = ["--config-dir", self.config_dir] if self.config_dir else []
        if self.config_name:
            arguments += ["--config-name", self.config_name]
        arguments += [*self.overrides, *self._method_overrides[method], *self._common]
        arguments += [f"data.seed={seed}", f"actor_rollout_ref.rollout.seed={seed}"]
        if rates[method] is not None:
            arguments.append(f"actor_rollout_ref.actor.optim.lr={rates[method]!r}")
        if self.test_files and not is_sweep:
            arguments.append(f"data.val_files=[{','.join(map(quote, self.test_files))}]")
        first_method = METHODS[method].first_stage
        sft_rate = rates[first_method] if first_method else rates[method] if method == "sft" else None
        if sft_rate is not None:  # The stage then lets its rate decay, as a tuned SFT does.
            arguments.append(f"++{PREFIX}.imitation.lr={sft_rate!r}")
        inputs = self._inputs[method] | ({} if is_sweep else fingerprint_files(self.test_files))
        sft_rate = sft_rate if first_method else None
        return Trial(method, seed, rates[method], is_sweep, arguments, sft_rate=sft_rate, inputs=inputs)


def _can_start(method: str, chosen: Rates) -> bool:
    """Return False if the method's first stage has no rate, because its whole sweep failed."""
    first_method = METHODS[method].first_stage
    return first_method is None or first_method in chosen


def _time_overrides(config: Any) -> list[str]:
    optimizer = config.actor_rollout_ref.actor.optim
    is_constant = (optimizer.get("warmup_style") or optimizer.get("lr_scheduler_type", "constant")) == "constant"
    if not is_constant or (optimizer.lr_warmup_steps_ratio and optimizer.lr_warmup_steps <= 0):
        raise OraRLError(
            "--seconds leaves the number of steps open, so no schedule can depend on it. Under actor_rollout_ref.actor."
            "optim, set lr_scheduler_type=constant, and give any warm-up as lr_warmup_steps."
        )
    overrides = [f"trainer.{key}={_ENDLESS}" for key in ("total_training_steps", "total_epochs")]
    return [*overrides, f"trainer.test_freq={ONLY_AT_THE_END}"]


def _common_overrides(config: Any) -> list[str]:
    trainer = config.trainer
    if trainer.val_only:
        raise OraRLError("trainer.val_only trains nothing, so there would be nothing to compare.")
    loggers = [trainer.logger] if isinstance(trainer.logger, str) else list(trainer.logger)
    overrides = [f"trainer.logger=[{','.join(dict.fromkeys([*loggers, 'file']))}]", "trainer.val_before_train=true"]
    overrides.append("trainer.resume_mode=disable")  # A trial's seconds must be those of one launch.
    if trainer.test_freq <= 0:
        overrides.append(f"trainer.test_freq={ONLY_AT_THE_END}")
    return overrides
