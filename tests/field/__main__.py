"""Judges the cases, and prints a table and the counts."""

import argparse
import os
import sys
import time
from fnmatch import fnmatchcase

from tests.field.declaring import all_cases
from tests.field.judging import judge, variants_of


def main():
    parser = argparse.ArgumentParser("python -m tests.field", description=__doc__)
    parser.add_argument("only", nargs="*", default=["*"], help="FILE or FILE.CASE, with wildcards")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each run's output and report")
    parser.add_argument("--run", choices=["use", "plant", "fix"], help="only this run, on the fewest ranks")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    cases = [
        case
        for name, case in all_cases().items()
        if any(fnmatchcase(name, only) or name.startswith(f"{only}.") for only in arguments.only)
        and (arguments.run in (None, "use") or getattr(case, arguments.run))
    ]
    if not cases:
        parser.error(f"no such case. There are: {', '.join(all_cases())}")
    failed = [case.name for case in cases if not _passes(case, arguments.run, arguments.verbose)]
    clean = sum(not case.finds for case in cases)
    print(f"\n{len(cases) - len(failed)} of {len(cases)} cases gave the expected verdicts.")
    print(f"Expected: {clean} clean, {len(cases) - clean} with a bug.")
    print(f"{sum(not case.workaround for case in cases)} of {len(cases)} need no workaround.")
    for case in cases:
        if case.workaround:
            print(f"  {case.name}: {case.workaround}")
    return f"Failed: {' '.join(failed)}" if failed else 0


def _passes(case, only_run, is_verbose):
    passes = True
    for ranks, variant in variants_of(case):
        run = variant or "use"
        if only_run and (run, ranks) != (only_run, case.ranks[0]):
            continue
        start = time.monotonic()
        is_expected, verdict, output = judge(case, ranks, variant)
        if is_verbose or not is_expected:
            print(output)
        where = f"{ranks} ranks" if ranks else ""
        row = f"{case.name:48} {case.release:24} {run:5} {where:8} {time.monotonic() - start:4.0f} s "
        print("ok  " if is_expected else "FAIL", row, verdict, flush=True)
        passes &= is_expected
    return passes


sys.exit(main())
