"""Composes each training command in a verl checkout's examples with the switch, and prints those that are refused.

    python scripts/verl_examples.py PATH/TO/verl

Each script runs in bash, in an empty folder and with no programs but a few that only handle text. `python` records its
arguments, and every other command does nothing. A script's own options stay at their defaults. A setting that the
installed verl lacks is added, so that the examples of another release can be judged too. The exit status is 1 if a
command is refused for anything but a critic or routing replay.
"""

import argparse
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from orarl.errors import OraRLError
from orarl.integrations.verl_plugin.startup.doctor import check_settings

MODULE = "verl.trainer.main_ppo"
EXPECTED = re.compile(r"critic\.enable|routing_replay|router_replay")
_SETTING = re.compile(r"\+*(?!hydra)\w+\.[\w.]+=")
_PROGRAMS = ("basename", "cat", "cut", "date", "dirname", "head", "tr")
_PRELUDE = f"""
python() {{ [ "${{2:-}}" = {MODULE} ] || return 0; printf '%s\\0' "${{@:3}}" >"$HOME/command"; }}
python3() {{ [ "${{1:-}}" != -c ] && python "$@"; }}  # With -c, the scripts ask whether this is an NPU machine.
ulimit() {{ :; }}
command_not_found_handle() {{ cat >/dev/null; }}
source "$0"
"""


def record_command(script: Path, variables: Mapping[str, str]) -> list[str]:
    """Return the arguments that the script gives to verl's trainer, or raise if it does not get that far."""
    with tempfile.TemporaryDirectory() as home:
        for name in _PROGRAMS:
            Path(home, name).symlink_to(shutil.which(name) or name)
        command = [shutil.which("bash") or "bash", "-c", _PRELUDE, str(script)]
        environment = {"HOME": home, "PATH": home, **variables}
        errors = subprocess.run(command, cwd=home, env=environment, input="", capture_output=True, text=True).stderr
        if (recorded := Path(home, "command")).exists():
            return recorded.read_text(encoding="utf-8").split("\0")[:-1]
    last = errors.strip().rpartition("\n")[2].removeprefix(f"{script}: ")
    if (unset := re.match(r"line \d+: ([A-Z_]+): ", last)) and unset[1] not in variables:
        return record_command(script, {**variables, unset[1]: "any"})  # The script wants its user to set this.
    raise ChildProcessError(last)


def judge(script: Path) -> tuple[str, str]:
    """Return `accepted`, `refused` or `not composed`, and the reason."""
    try:
        arguments = record_command(script, {})
    except ChildProcessError as error:
        return "not composed", f"the script ends before it calls the trainer: {error}"
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-name", default="ppo_trainer")
    parser.add_argument("--config-path")  # The scripts name verl's own folder.
    options, overrides = parser.parse_known_args(arguments)
    overrides = [f"++{word.lstrip('+')}" if _SETTING.match(word) else word for word in overrides]
    try:
        check_settings(None, options.config_name, [*overrides, "algorithm.adv_estimator=orarl"])
    except OraRLError as error:
        first, *reasons = str(error).splitlines()
        return ("refused", "\n".join(reasons)) if first.endswith("cannot start:") else ("not composed", first)
    return "accepted", ""


def main(checkout: Path) -> int:
    logging.captureWarnings(True)
    logging.disable(logging.WARNING)
    calls_trainer = re.compile(rf"{re.escape(MODULE)}\b")
    paths = sorted(checkout.resolve().glob("examples/**/*.sh"))
    scripts = [path for path in paths if calls_trainer.search(path.read_text(encoding="utf-8"))]
    if not scripts:
        sys.exit(f"{checkout} has no script in examples that runs {MODULE}.")
    counts, is_unexpected = Counter[str](), False
    for script in scripts:
        verdict, reasons = judge(script)
        counts[verdict] += 1
        if verdict != "accepted":
            print(f"{os.path.relpath(script, checkout)}: {verdict}", *reasons.splitlines(), sep="\n    ")
        is_unexpected |= verdict == "refused" and not all(map(EXPECTED.search, reasons.splitlines()))
    print(f"Of {len(scripts)} scripts: {', '.join(f'{count} {verdict}' for verdict, count in counts.items())}.")
    return int(is_unexpected)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
