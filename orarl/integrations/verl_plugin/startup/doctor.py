"""Runs the checks of `orarl doctor`, which are those that the trainer makes at its start, on more of the data."""

import contextlib
import importlib
import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orarl.errors import OraRLError
from orarl.integrations.launch.local_run import quote
from orarl.integrations.launch.shipped import RECIPES, has_config, mend_arguments
from orarl.integrations.verl_plugin import switch
from orarl.oracles.bare import WATCH_NOTE, describe_withheld
from orarl.oracles.oracle import SCORE_TOLERANCE, Fault, count_withheld, refuse_mostly_bad
from orarl.teachers.compatibility import Finding
from orarl.training.rows import Prompt

_VERL_CONFIGS = "verl.trainer.config"
_STAND_IN = "orarl_recipe"
_BAD_ORACLES_SHOWN = 10


def check_installation() -> Iterator[Finding]:
    importlib.import_module("verl")
    switch.require_supported()
    packages = ", ".join(f"{name} {version(name)}" for name in ("orarl", "verl", "torch", "transformers", "ray"))
    yield "ok", f"Versions: {packages}, Python {sys.version.split()[0]}."
    switch.require_loaded([f"algorithm.adv_estimator={switch.ESTIMATOR}"])
    for trainer in ("v1", "legacy"):
        importlib.import_module(f"orarl.integrations.verl_plugin.trainer.{trainer}")
    yield "ok", "Plugin: verl loads it."


def check_gpu_packages(config: DictConfig) -> Iterator[Finding]:
    """Name what a command for GPUs lacks here. That is a failure only on a machine that could run the command."""
    roles, address = config.actor_rollout_ref, OmegaConf.select(config, "ray_kwargs.ray_init.address")
    if config.trainer.device == "cpu" or (address or os.environ.get("RAY_ADDRESS")) not in (None, "local", "auto"):
        return
    needed = {roles.rollout.name: f"'verl[{roles.rollout.name}]=={switch.SUPPORTED_VERSION}'"}
    attention = OmegaConf.select(roles.model, "override_config.attn_implementation") or "flash_attention_2"
    if attention == "flash_attention_2" and roles.actor.strategy in switch.FSDP_ENGINES:
        needed["flash_attn"] = "--no-build-isolation flash-attn==2.8.3"
    missing = [name for name in ("vllm", "sglang", "flash_attn") if name in needed and not find_spec(name)]
    if not missing:
        return
    lack = f"The command needs {' and '.join(missing)}, which this environment lacks."
    fix = " && ".join(f"pip install {needed[name]}" for name in missing)
    if torch.cuda.device_count():
        raise OraRLError(f"{lack} Run: {fix}\nIf it goes to another machine, set RAY_ADDRESS to that cluster.")
    yield "warn", f"{lack} This machine has no GPU either. On the one that trains, run: {fix}"


def compose_config(folder: str | None, name: str, overrides: Sequence[str]) -> DictConfig:
    """Return the config that the trainer would make of the same arguments."""
    overrides = mend_arguments(overrides, name)
    is_the_user_s = folder is not None and has_config(folder, name)
    if folder is None and not has_config(RECIPES, name):
        with initialize_config_module(_VERL_CONFIGS, version_base=None):
            return compose(name, overrides)
    folders = [quote(f"file://{Path(path).resolve()}") for path in (folder, RECIPES) if path is not None]
    overrides.insert(0, f"hydra.searchpath=[pkg://{_VERL_CONFIGS},{','.join(folders)}]")
    if is_the_user_s:
        with initialize_config_dir(str(Path(str(folder)).resolve()), version_base=None):
            return compose(name, overrides)
    # Hydra does not look for the first config on that path, so one that only names the recipe stands in.
    ConfigStore.instance().store(_STAND_IN, {"defaults": [name.removesuffix(".yaml")]})
    with initialize_config_module(_VERL_CONFIGS, version_base=None):
        return compose(_STAND_IN, overrides)


def read_config(folder: str | None, name: str | None, overrides: Sequence[str]) -> DictConfig:
    with _reading_overrides():
        return compose_config(folder, name or "ppo_trainer", overrides)


@contextlib.contextmanager
def _reading_overrides() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise OraRLError(f"verl cannot read the overrides: {error}") from None


def check_settings(folder: str | None, name: str | None, overrides: Sequence[str]) -> DictConfig:
    """Make only the checks that need no file, so that this also serves for a command that will run elsewhere."""
    from orarl.integrations.verl_cpu import preset
    from orarl.integrations.verl_plugin.startup.preflight import check_config

    config = read_config(folder, name, overrides)
    with _reading_overrides():
        if preset.is_requested(config):
            preset.replace_hardware(config)
        check_config(config)
    return config


def check_run(config: DictConfig, samples: int | None) -> Iterator[Finding]:
    """Yield a finding for each check, and raise at the first that fails. At most `samples` oracles are scored."""
    from verl.trainer.ppo.utils import create_rl_dataset, need_reference_policy
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    from orarl.integrations.verl_plugin.startup.overrides import adjust_config, adjust_for_objective, overridden
    from orarl.integrations.verl_plugin.startup.preflight import check_config, find_warnings
    from orarl.integrations.verl_plugin.startup.run_setup import Setup

    if not switch.is_selected(config):
        raise OraRLError(
            f"These overrides do not select the method. Add algorithm.adv_estimator={switch.ESTIMATOR}, or +orarl=opd."
        )
    logging.getLogger(find_warnings.__module__).setLevel(logging.ERROR)  # its warnings become findings
    # verl imports vLLM to check the rank of an adapter that is not merged, and the last check names missing packages.
    without_vllm = {} if find_spec("vllm") else {"actor_rollout_ref.model.lora.merge": True}
    with overridden(config, without_vllm):
        validate_config(config, use_reference_policy=need_reference_policy(config), use_critic=False)
    OmegaConf.resolve(config)
    omega_conf_to_dataclass(config.actor_rollout_ref.rollout)  # this dataclass checks its own fields
    settings = check_config(config)
    yield "ok", "Settings: verl and the method accept them."
    yield from (("warn", warning) for warning in find_warnings(config))
    logging.getLogger("orarl").setLevel(logging.WARNING)  # the findings say what the trainer would log
    changes = [*adjust_config(config), *adjust_for_objective(config, settings)]
    setup = Setup(config, settings)
    for change in (*changes, *setup.changes):
        yield "ok", f"The trainer will use {change}"
    yield from setup.findings
    note = ", before overlong prompts are filtered" if config.data.filter_overlong_prompts else ""
    config.data.filter_overlong_prompts = False  # the filter would read every sample

    def load(part: str) -> Any:
        files, limit = config.data[f"{part}_files"], config.data[f"{part}_max_samples"]
        try:
            return create_rl_dataset(
                files, config.data, setup.model.tokenizer, setup.model.processor, max_samples=limit
            )
        except Exception as error:  # the readers' own errors often name no file
            raise OraRLError(f"verl cannot read data.{part}_files={files}. It needs Parquet or JSON rows.") from error

    dataset, validation = load("train"), load("val")
    setup.builder.check(dataset)
    yield "ok", f"Data: {len(dataset)} training and {len(validation)} validation samples{note}."
    if not (switch.uses_oracles(config) or settings.imitation.share):
        return

    prompts = setup.builder.score_first_oracles(dataset, samples or len(dataset))
    for sentence in setup.builder.texts.describe():
        yield "ok", sentence
    refuse_mostly_bad([prompt.oracle for prompt in prompts[: config.data.train_batch_size]])
    refuse_mostly_bad([prompt.oracle for prompt in prompts], "the first")
    yield from _describe_oracles(prompts, len(dataset))
    bare = sum(prompt.oracle.fault is None and prompt.oracle.source.is_bare for prompt in prompts)
    if bare and settings.oracle.bare == "auto":
        yield "ok", f"{bare} of the usable oracles are bare answers. {WATCH_NOTE}"


def _describe_oracles(prompts: Sequence[Prompt], total: int) -> Iterator[Finding]:
    good = [prompt for prompt in prompts if prompt.oracle.fault is None]
    bad = [prompt.oracle for prompt in prompts if prompt.oracle.fault not in (None, Fault.BARE)]
    scored = [prompt for prompt in good if prompt.oracle.score is not None]
    scores = [prompt.oracle.score or 0.0 for prompt in scored]
    checked = f"all {total}" if len(prompts) == total else f"the first {len(prompts)} (--samples all checks {total})"
    if good:
        mean = f", with a mean score of {fmean(scores):.3g}" if scores else ""
        yield "ok", f"Oracles: {len(good)} of {checked} are usable{mean}."
        if unscored := len(good) - len(scored):
            yield "ok", f"{unscored} of them need the run's tools or reward model, so only the run will score them."
        yield "ok", f"For example, {good[0].oracle}."
    else:
        yield "warn", f"Oracles: none of {checked} will train."
    tasks = [prompt.task for prompt in prompts]
    if withheld := count_withheld([prompt.oracle for prompt in prompts], tasks):
        yield "warn", describe_withheld(withheld, Counter(tasks))

    if bad:
        counts = Counter(oracle.fault.value.replace("_", " ") for oracle in bad if oracle.fault)
        faults = ", ".join(f"{count} {fault}" for fault, count in counts.items())
        lines = [f"{oracle}." for oracle in bad[:_BAD_ORACLES_SHOWN]]
        if len(bad) > _BAD_ORACLES_SHOWN:
            lines.append(f"... and {len(bad) - _BAD_ORACLES_SHOWN} more.")
        yield "warn", "\n- ".join([f"{len(bad)} of the groups will train without an oracle ({faults}):", *lines])
    low, high = [], []
    for prompt, score in zip(scored, scores, strict=True):
        if score < prompt.reward_range[1] - SCORE_TOLERANCE:
            low.append(prompt.oracle)
        elif score > prompt.reward_range[1] + SCORE_TOLERANCE:
            high.append(prompt.oracle)
    if low:
        worst = min(low, key=lambda oracle: oracle.score or 0.0)
        yield "warn", f"{len(low)} usable oracle(s) score below the top of reward_range. The lowest: {worst}."
    if high:
        yield "warn", f"{len(high)} oracle(s) score above algorithm.orarl.reward_range; widen it. {high[0]}."
