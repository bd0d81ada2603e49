"""`python -m orarl.easyr1` takes the arguments of EasyR1's `verl.trainer.main`. This file is also a reward function."""

import sys

from orarl.errors import MissingExtra, OraRLError
from orarl.integrations.installed_host import require_easyr1
from orarl.rewards.easyr1_reward import compute_score

__all__ = ["compute_score"]
REWARD_NAME, REWARD_TYPE = "orarl", "batch"  # EasyR1 reads these


def _main() -> None:
    try:
        require_easyr1()
        from orarl.integrations.easyr1.launcher import launch
        from orarl.toolkit.prepare.easyr1_run import use_prepared_data

        launch(use_prepared_data)
    except (OraRLError, MissingExtra) as error:
        sys.exit(f"orarl: {getattr(error, 'cause', error)}")  # Ray wraps an error of the trainer's process


if __name__ == "__main__":
    _main()
