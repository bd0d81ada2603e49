#!/usr/bin/env bash
# Does what `orarl submit` does, from a checkout, on a machine that has only Python and Ray.
#
#   scripts/submit.sh [--wheel FILE] [options of `ray job submit`] -- TRAINER_ARGUMENTS...
set -euo pipefail
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH} exec python -m orarl.integrations.launch.submitting "$@"
