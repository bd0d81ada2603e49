#!/usr/bin/env bash
# scripts/test.sh [--all] [pytest arguments]: installs what it needs, then runs the tests.
# --all adds the slow ones, which also download the newest torch and SmolLM2-135M-Instruct.
# Set EASYR1 to a checkout of EasyR1 to run its tests too.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
[ -z "${EASYR1:-}" ] || scripts/setup_layer.sh easyr1
if [ "${1:-}" = --all ]; then
  shift
  scripts/setup_layer.sh newest-torch
else
  set -- -m 'not slow' "$@"
fi
exec .venv/bin/python -m pytest "$@"
