#!/usr/bin/env bash
# Submits verl's training command to a running Ray cluster.
#
#   scripts/submit.sh [--wheel FILE] [options of `ray job submit`] -- TRAINER_ARGUMENTS...
#
# --wheel ships orarl with the job, for nodes that have verl and not the plugin.
set -euo pipefail
usage() { sed -n '4s/^# */usage: /p' "${BASH_SOURCE[0]}" >&2; exit 2; }

options=()
wheel=
while [ "${1-}" != -- ]; do
  case ${1-} in
    '' | -h | --help) usage ;;
    --wheel) wheel=${2:?--wheel needs a file}; shift ;;
    --wheel=*) wheel=${1#*=} ;;
    *) options+=("$1") ;;
  esac
  shift
done
shift

if [ -n "$wheel" ]; then
  if [[ " ${options[*]-} " == *" --runtime-env"* ]]; then
    echo "--wheel makes the job's runtime environment, so leave out --runtime-env. Set variables with" \
      "++ray_kwargs.ray_init.runtime_env.env_vars.NAME=VALUE." >&2
    exit 2
  fi
  # Given the file itself, Ray would run pip on every node and install a second torch over the cluster's own.
  unpacked=$(mktemp -d)
  trap 'rm -rf "$unpacked"' EXIT
  runtime_env=$(python - "$wheel" "$unpacked" <<'PYTHON'
import json, pathlib, sys, zipfile
wheel, folder = sys.argv[1:]
if not zipfile.is_zipfile(wheel):
    sys.exit(f"{wheel} is not a wheel. Build one with: pip wheel --no-deps --wheel-dir dist .")
zipfile.ZipFile(wheel).extractall(folder)
print(json.dumps({"py_modules": sorted(map(str, pathlib.Path(folder).iterdir()))}))
PYTHON
  )
  options+=(--runtime-env-json "$runtime_env")
fi

# The plugin checks the other nodes, but cannot speak up where the launcher's own node lacks it.
launcher='
import importlib.metadata, os, platform, sys
if not any(importlib.metadata.distributions(name="orarl")):
    sys.exit(f"Node {platform.node()}, which runs the launcher, has no orarl. Install it, or submit with --wheel.")
os.execv(sys.executable, [sys.executable, "-m", "verl.trainer.main_ppo", *sys.argv[1:]])'
ray job submit ${options[@]+"${options[@]}"} -- python -c "$launcher" "$@"
