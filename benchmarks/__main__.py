"""Run the named suites, or all of them. The exit status is 1 if a target is missed."""

import importlib
import sys
from pathlib import Path

suites = sys.argv[1:] or sorted(path.stem[6:] for path in Path(__file__).parent.glob("bench_*.py"))
missed = 0
for suite in suites:
    print(f"\n{suite}")
    for figure in importlib.import_module(f"benchmarks.bench_{suite}").figures():
        print(f"  {figure}", flush=True)
        missed += not figure.met
sys.exit(1 if missed else 0)
