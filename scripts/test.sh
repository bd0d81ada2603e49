#!/usr/bin/env bash
# scripts/test.sh [--all] [pytest arguments]: installs what it needs, then runs the tests.
# --all adds the slow launches, two of which download SmolLM2-135M-Instruct.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
if [ "${1:-}" = --all ]; then shift; else set -- -m 'not slow' "$@"; fi
exec .venv/bin/python -m pytest "$@"
