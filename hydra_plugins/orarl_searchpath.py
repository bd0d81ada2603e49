"""Lets Hydra find `+orarl=NAME` from any directory. `hydra_plugins` is a namespace package: add no __init__.py."""

import sys
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

from orarl.integrations.verl_plugin import switch


class OraRLSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        switch.require_loaded(sys.argv[1:])  # Hydra calls this even where verl does not call our entry point
        package = Path(switch.__file__).parents[2]  # `orarl.__file__` is None beside a clone of that name
        # A wheel has the presets inside the package. A checkout, which shadows it in its own folder, has them beside.
        parent = package if (package / "configs").is_dir() else package.parent
        search_path.append("orarl", f"file://{parent / 'configs'}")
