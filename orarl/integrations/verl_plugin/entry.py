"""The `verl.plugins` entry point. `import verl` runs this in every process and hides its errors, so it does little."""

import os

from orarl.integrations.verl_cpu import PLATFORM
from orarl.integrations.verl_plugin import patches

patches.install()

if os.environ.get("VERL_PLATFORM") == PLATFORM:  # a Ray worker of a run on the CPU back end
    from orarl.integrations.verl_cpu import patches as cpu_patches

    cpu_patches.install()
