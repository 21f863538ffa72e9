"""Run the named suites, or all of them. The exit status is 1 if a target is missed."""

import importlib
import subprocess
import sys
from pathlib import Path

suites = sys.argv[1:] or sorted(path.stem[6:] for path in Path(__file__).parent.glob("bench_*.py"))
if len(suites) > 1:
    # A process each, or one suite's heap would change how often the next one's garbage is collected.
    sys.exit(max(subprocess.call([sys.executable, "-m", "benchmarks", suite]) != 0 for suite in suites))

print(f"\n{suites[0]}", flush=True)
missed = False
for figure in importlib.import_module(f"benchmarks.bench_{suites[0]}").figures():
    print(f"  {figure}", flush=True)
    missed |= not figure.met
sys.exit(missed)
