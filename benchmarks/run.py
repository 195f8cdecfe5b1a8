"""Measures every figure in the docs, and prints them as Markdown tables. The exit status is 1 if a target is missed.

python benchmarks/run.py lock calls --musik-seconds 962
"""

import argparse
import sys
from importlib import import_module

TASK_GROUPS = ("lock", "long", "guises", "paper", "stock", "more")  # of the tasks in tasks.py
COMPARISONS = ("command", "horizons", "peers", "rivals", "table1")
PROBLEM_SETS = ("applied", "generated", "model_error")
SECTIONS = (*TASK_GROUPS, *PROBLEM_SETS, *COMPARISONS, "scaling", "ablations", "calls", "growth", "workers", "devices")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all, which takes hours")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="the rows whose name contains one of these")
    parser.add_argument("--seeds", type=int, help="by default, as many as the docs state for each section")
    parser.add_argument("--first-seed", type=int, default=1000, help="the defaults were tuned on seeds below 100")
    parser.add_argument("--jobs", type=int, default=1, help="trials that run at once")
    parser.add_argument("--musik-seconds", type=float, help="MusIK's CPU time on the H=100 lock on this machine")
    options = parser.parse_args()
    if unknown_sections := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {sorted(unknown_sections)}")
    has_missed_target = False
    for section in options.sections or SECTIONS:
        options.section = section
        print(f"\n## {section}", flush=True)
        module = import_module("targets" if section in (*TASK_GROUPS, "command") else section)
        has_missed_target |= bool(module.main(options))
    return has_missed_target


if __name__ == "__main__":
    sys.exit(main())
