#!/usr/bin/env bash
# scripts/test.sh [--all] [pytest arguments]: installs what it needs, then runs two files of tests at a time.
# --all adds the slow ones, which also download the newest torch and SmolLM2-135M-Instruct.
# Set EASYR1 to a checkout of EasyR1 to run its tests too.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
scripts/setup_layer.sh vllm
scripts/setup_layer.sh newest-transformers
[ -z "${EASYR1:-}" ] || scripts/setup_layer.sh easyr1
python=(.venv/bin/python)
if [ "${1:-}" = --all ]; then
  shift
  scripts/setup_layer.sh newest-torch
else
  set -- -m 'not slow and not environments' "$@"
  # Most of a tiny launch is the import of the same libraries in each process. A fork cannot use CUDA.
  if [ "$(uname -s)" = Linux ] && ! nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
    python+=(benchmarks/preloading/fork_server.py .venv/bin/python)
  fi
fi
# On busy cores, torch's threads spend most of their time waiting for each other.
OMP_NUM_THREADS=1 exec "${python[@]}" -m pytest --numprocesses 2 --dist loadfile "$@"
