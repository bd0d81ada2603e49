#!/usr/bin/env bash
# scripts/test_gpu.sh [pytest arguments]: runs every test that needs a GPU, and fails if there is none.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if ! nvidia-smi -L 2>/dev/null | grep '^GPU'; then
  echo "No GPU found: nvidia-smi lists none." >&2
  exit 1
fi
scripts/setup.sh
.venv/bin/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "No GPU found: torch sees none.")'
exec .venv/bin/python -m pytest -m gpu "$@"
