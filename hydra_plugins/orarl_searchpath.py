"""Lets Hydra find the presets and recipes anywhere. `hydra_plugins` is a namespace package: add no __init__.py."""

import sys

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

from orarl.integrations.launch.shipped import PRESETS, RECIPES
from orarl.integrations.verl_plugin import switch


class OraRLSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        switch.require_loaded(sys.argv[1:])  # Hydra calls this even where verl does not call our entry point
        search_path.append("orarl", f"file://{PRESETS}")
        is_launcher = "verl" in sys.modules and "orarl.cli.main" not in sys.modules  # Our commands add them by hand.
        if is_launcher and any(word.startswith(("--config-name", "-cn")) for word in sys.argv):
            # Hydra puts `--config-dir` before the first `schema`, so a user's copy of a recipe wins over ours.
            search_path.append("schema", "structured://")
            search_path.append("orarl", f"file://{RECIPES}")
