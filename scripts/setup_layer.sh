#!/usr/bin/env bash
# scripts/setup_layer.sh NAME: makes a test environment, .venv-NAME, that has a few packages of its own and finds the
# rest in .venv. It does nothing when that exists and is up to date; delete a `newest` one to get a newer version.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
case "${1:-}" in
  easyr1) packages=(transformers==4.57.6 'datasets<5' einops 'numpy<2.5') ;;
  newest-torch) packages=(torch torchvision 'numpy<2.5') ;;
  newest-transformers) packages=(transformers) ;;
  vllm) packages=(--no-deps --requirement tests/vllm/requirements.txt) ;;
  *) echo "usage: scripts/setup_layer.sh easyr1|newest-torch|newest-transformers|vllm" >&2; exit 2 ;;
esac
scripts/setup.sh
folder=.venv-$1
wanted="$(cat .venv/orarl-setup scripts/setup_layer.sh tests/vllm/requirements.txt | cksum)"
[ "$(cat "$folder/orarl-setup" 2>/dev/null)" != "$wanted" ] || exit 0

echo "Installing ${packages[*]} into $PWD/$folder." >&2
.venv/bin/python -m venv --clear "$folder"
"$folder/bin/python" -m pip install --quiet --disable-pip-version-check "${packages[@]}"
packages_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
.venv/bin/python -c 'import sys; print(f"import site; site.addsitedir({sys.argv[1]!r})")' "$(packages_of .venv)" \
  >"$(packages_of "$folder")/venv_below.pth"
echo "$wanted" >"$folder/orarl-setup"
