#!/usr/bin/env bash
# Rewrites requirements.lock from pyproject.toml, for every platform and Python 3.10 to 3.12. Needs uv.
# Versions already in the lock stay; `scripts/lock.sh --upgrade-package torch==X` moves one.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
uv pip compile pyproject.toml --all-extras --universal --python-version 3.10 --no-annotate --quiet \
  --custom-compile-command scripts/lock.sh --output-file requirements.lock "$@"
