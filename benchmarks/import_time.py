"""How much longer `import verl` takes with the plugin than without. Run: python benchmarks/import_time.py"""

import argparse
import os
import subprocess
import sys
from statistics import median

# Reports the whole import, and the part of it that loading our entry point takes.
_TIMED_IMPORT = """
import time
from importlib.metadata import EntryPoint

load, ours = EntryPoint.load, 0.0

def timed_load(entry_point):
    global ours
    start = time.perf_counter()
    loaded = load(entry_point)
    if entry_point.name == "orarl":
        ours += time.perf_counter() - start
    return loaded

EntryPoint.load = timed_load
start = time.perf_counter()
import verl
print(time.perf_counter() - start, ours)
"""


def time_import(plugins: str) -> tuple[float, float]:
    environment = {**os.environ, "VERL_USE_EXTERNAL_PLUGINS": plugins}
    output = subprocess.check_output([sys.executable, "-c", _TIMED_IMPORT], env=environment, text=True)
    whole, ours = map(float, output.split()[-2:])
    if (ours > 0) != (plugins == "auto"):
        sys.exit(f"With VERL_USE_EXTERNAL_PLUGINS={plugins} the plugin took {ours} s. Is orarl installed?")
    return whole, ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10, help="how many fresh processes of each kind")
    pairs = parser.parse_args().pairs
    time_import("auto")  # warms the file cache
    ratios, shares = [], []
    for pair in range(pairs):
        times = {plugins: time_import(plugins) for plugins in (("auto", "none") if pair % 2 else ("none", "auto"))}
        ratios.append(times["auto"][0] / times["none"][0])
        shares.append(times["auto"][1] / times["auto"][0])
    print(f"with / without the plugin: median {median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")
    print(f"our entry point's share of the import: median {median(shares):.2%}")


if __name__ == "__main__":
    main()
