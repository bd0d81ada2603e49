#!/usr/bin/env bash
# scripts/setup.sh [--text]: makes .venv from requirements.lock. Does nothing, and needs no network, when it is up to
# date. --text leaves out the extras for media and masks, and the tests' chat templates.
# Set PYTHON to choose the interpreter (3.10 to 3.12).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then device=gpu; else device=cpu; fi
wanted="$(cat requirements.lock pyproject.toml scripts/setup.sh | cksum) $device $(pwd -P)"
stamp=.venv/orarl-setup
if [ "${1:-}" = --text ]; then scope=text; else scope=all; fi
case "$(cat "$stamp" 2>/dev/null)" in "$wanted all" | "$wanted $scope") [ ! -x .venv/bin/python ] || exit 0 ;; esac

supported() { "$1" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null; }
python=
if [ -n "${PYTHON:-}" ]; then candidates=("$PYTHON"); else candidates=(python3 python3.12 python3.11 python3.10); fi
for candidate in "${candidates[@]}"; do
  if supported "$candidate"; then python=$candidate; break; fi
done
if [ -z "$python" ]; then
  echo "verl needs Python 3.10, 3.11 or 3.12, but none of these is one: ${candidates[*]}. Set PYTHON." >&2
  exit 1
fi

echo "Installing orarl and verl into $PWD/.venv for the $device; this takes a few minutes." >&2
supported .venv/bin/python || "$python" -m venv .venv
rm -f "$stamp"
log=.venv/setup.log
: >"$log"
trap '[ $? -eq 0 ] || { tail -n 20 "$log"; echo "The installation failed; its log is $PWD/$log."; } >&2' EXIT
# The lock is complete, so nothing is resolved. pip follows the user's index settings, and compiles bytecode.
install() { .venv/bin/python -m pip install --no-deps --disable-pip-version-check "$@" >>"$log" 2>&1; }

pinned() { grep -o "^$1==[0-9.]*" requirements.lock; }
# From the user's own index if that has them, and else from PyTorch's, which uv knows.
install_cpu_builds() {
  install "$@" || {
    install uv &&
      .venv/bin/uv pip install --python .venv/bin/python --no-deps --compile-bytecode --torch-backend cpu "$@" >>"$log" 2>&1
  }
}

left_out='#'
builds=("$(pinned torch)+cpu")
if [ "$scope" = text ]; then
  left_out+='|torchvision==|pycocotools=='
else
  builds+=("$(pinned torchvision)+cpu")
fi
if [ "$device" = cpu ] && [ "$(uname -s)" = Linux ]; then
  # The usual Linux build of torch runs on a CPU too, but it brings gigabytes of CUDA.
  if install_cpu_builds "${builds[@]}"; then
    left_out+='|torch==|torchvision==|nvidia-|cuda-'
  else
    echo "No index in reach has ${builds[*]}, so .venv gets the CUDA build: a download of about 3 GB." >&2
  fi
fi
grep -Ev "^($left_out)" requirements.lock >.venv/requirements.txt
install --requirement .venv/requirements.txt
# The tests read the chat templates in TRL's wheel. It stays off the import path, because verl cannot use this version.
[ "$scope" = text ] || install --upgrade --no-compile --target .venv/chat-templates trl==1.20.0
install --no-build-isolation --editable .
echo "$wanted $scope" >"$stamp"
