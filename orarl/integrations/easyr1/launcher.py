"""Runs EasyR1's own `main`, with our config and trainer if the command asks for any of our features."""

import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import ray
from omegaconf import OmegaConf, ValidationError
from verl.trainer import data_loader
from verl.trainer import main as stock

from orarl.config import PREFIX
from orarl.config.run_checks import ESTIMATOR
from orarl.errors import OraRLError
from orarl.integrations.easyr1 import patches
from orarl.integrations.easyr1.config import TASKS, Config
from orarl.integrations.easyr1.dataset import Dataset
from orarl.integrations.easyr1.scoring import THINKS_KEY, RewardManager
from orarl.integrations.easyr1.trainer import Trainer
from orarl.integrations.easyr1.worker import OraRLWorker
from orarl.tasks.formats import assume_open_think_block


def launch(prepare_data: Callable[[Any, str | None, str], None]) -> None:
    try:
        OmegaConf.structured(stock.PPOConfig())
    except ValidationError as error:
        raise OraRLError(
            f"omegaconf {version('omegaconf')} refuses EasyR1's own defaults ({error.full_key}), with or without "
            "orarl. Run: pip install 'omegaconf<2.4'"
        ) from None
    if any(word.startswith("+orarl=") for word in sys.argv):
        raise OraRLError(f"The presets of +orarl are verl's. Set their keys instead, as in {PREFIX}.oracle_boost=1.")
    # Our keys may start with `++`, as they do in verl's commands.
    sys.argv = [word.lstrip("+") if word.lstrip("+").startswith(PREFIX) else word for word in sys.argv]
    if not _asks_for_ours():
        stock.main()
        return
    _show_our_log()
    Config.prepare_data = prepare_data
    with patches.MAIN.during(stock, PPOConfig=Config, Runner=ray.remote(num_cpus=1)(Runner)):
        stock.main()


class Runner:
    def run(self, config: Config) -> None:
        _show_our_log()
        assume_open_think_block(getattr(config.worker.reward, THINKS_KEY))
        classes = {"RayPPOTrainer": Trainer, "FSDPWorker": OraRLWorker} if config.needs_our_trainer else {}

        def create_dataloader(*args: Any) -> Any:
            with patches.DATASET.during(data_loader, RLHFDataset=Dataset):
                loaders = data_loader.create_dataloader(*args)
            config.fit_to_data(loaders[0].dataset)
            return loaders

        with patches.MAIN.during(
            stock, create_dataloader=create_dataloader, AutoRewardManager=RewardManager, **classes
        ):
            stock.Runner.__ray_actor_class__().run(config)


def _asks_for_ours() -> bool:
    given: Any = OmegaConf.from_cli()
    if "config" in given:
        try:
            given = OmegaConf.merge(OmegaConf.load(given.config), given)
        except OSError as error:
            raise OraRLError(f"Cannot read config={given.config}: {error.strerror}.") from None
    keys = "algorithm.adv_estimator", "worker.reward.reward_function", PREFIX
    estimator, reward, section = (OmegaConf.select(given, key) for key in keys)
    if section is not None and not OmegaConf.is_dict(section):
        raise OraRLError(f"{PREFIX} is a section, so it cannot be {section!r}. Set its keys: {PREFIX}.KEY=VALUE.")
    return str(estimator).lower() == ESTIMATOR or reward == TASKS or section is not None


def _show_our_log() -> None:
    """Send our log to standard output, because EasyR1 only prints and sets up no logging."""
    logger = logging.getLogger("orarl")
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.propagate = False
