"""The `verl.plugins` entry point. `import verl` runs this in every process and hides its errors, so it does little.

No patch that it installs alters a run that selects nothing of ours.
"""

import os
import sys

from orarl.integrations.launch.shipped import mend_arguments
from orarl.integrations.verl_cpu import PLATFORM
from orarl.integrations.verl_plugin import switch
from orarl.integrations.verl_plugin.rollout import patches as rollout_patches
from orarl.integrations.verl_plugin.startup import patches as startup_patches
from orarl.integrations.verl_plugin.trainer import patches as trainer_patches

sys.argv[1:] = mend_arguments(sys.argv[1:])  # Hydra reads them after verl is imported.
startup_patches.install_launch_check()

if switch.is_supported():  # On another version these could break stock runs, and the launch check refuses ours.
    startup_patches.install()
    rollout_patches.install()
    trainer_patches.install()

if os.environ.get("VERL_PLATFORM") == PLATFORM:  # This process is a Ray worker of a run on the CPU back end.
    from orarl.integrations.verl_cpu import patches as cpu_patches

    cpu_patches.install()
