#!/usr/bin/env bash
# scripts/test_gpu.sh [--cpu] [--launches] [pytest arguments]: runs the GPU tests and benchmarks, within 8 minutes.
# It installs nothing, and needs only torch, transformers, triton and pytest. Where verl and vLLM are installed, it goes
# on to real launches, which --launches runs alone. --cpu runs the same on the CPU, at tiny sizes. With arguments for
# pytest, it runs only the tests that they choose.
# Set PYTHON to choose the interpreter; the default is that of .venv if there is one, and else python3.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if [ -x .venv/bin/python ]; then default=.venv/bin/python; else default=python3; fi
exec "${PYTHON:-$default}" -m tests.gpu_kit "$@"
