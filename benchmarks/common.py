"""Utilities of all sections: subprocesses, resource usage, and Markdown tables that are printed row by row."""

import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

DOCS = Path(__file__).parent.parent / "docs"
MIN_SUCCESS_FRACTION = 0.9  # the fraction of seeds that must meet a target


def list_seeds(options, default_count):
    return range(options.first_seed, options.first_seed + (options.seeds or default_count))


def filter_names(options, names):
    return [name for name in names if not options.only or any(substring in name for substring in options.only)]


def map_in_new_processes(options, function, *iterables):
    """`map`, with a new process for each call, so that its CPU time includes imports and compilation."""
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        return list(pool.map(function, *iterables))


def get_process_cost():
    """This process's CPU seconds and peak megabytes so far."""
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_command(*arguments, program=("-m", "flambe_rl")):
    """Runs the command. Returns its wall seconds, CPU seconds and peak megabytes."""
    start, streams = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *program, *map(str, arguments)], **streams) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"the command {arguments} failed with wait status {status}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def save_figure(figure, name):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(DOCS / name, metadata={"Date": None})


class Table:
    def __init__(self, *headings):
        self.has_missed_target = False
        print(f"\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}", flush=True)

    def print_row(self, *cells):
        print(f"| {' | '.join(map(_format_cell, cells))} |", flush=True)


def _format_cell(cell):
    if isinstance(cell, float | np.floating):
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
    return f"{cell:,}" if isinstance(cell, int | np.integer) else str(cell)
