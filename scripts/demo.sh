#!/usr/bin/env bash
# scripts/demo.sh [OUT_DIR] [KEY=VALUE ...]: installs what it needs, then trains a small model on the CPU.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh" --text
exec "$root/.venv/bin/orarl" demo "$@"
