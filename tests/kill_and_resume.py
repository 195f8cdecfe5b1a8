"""Runs the command in forked processes that are killed by SIGKILL at given points, and resumes each. Prints JSON.

A point is an env step or a file operation. At an `fsync` the file is first truncated to half its size.
"""

import json
import os
import signal
import stat
import sys
from pathlib import Path

import numpy as np
import scipy.cluster.hierarchy  # noqa: F401  (once, and not in each child)

from flambe_rl.cli import main
from flambe_rl.simulation import opening

FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")


def run_in_child(arguments, output_directory, kill_kind=None, kill_index=None):
    """The exit status of the command in a child process that is killed at point `kill_index` of `kill_kind`.

    Each point appends its kind ("s": env step, "w": fsync, "f": other file operation) to OUTPUT_DIRECTORY.log.
    """
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    log_descriptor, point_count = os.open(f"{output_directory}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 0
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def record_point(point_kind, count=1, before_kill=lambda: None):
        nonlocal point_count
        if point_kind == kill_kind and (point_count := point_count + count) >= kill_index:
            before_kill()
            os.kill(os.getpid(), signal.SIGKILL)
        os.write(log_descriptor, point_kind.encode() * count)

    def wrap_step(step):
        return lambda self, env_indices, action: record_point("s", len(env_indices)) or step(self, env_indices, action)

    for simulator_class in (opening.SequentialSimulator, opening.VectorSimulator):
        simulator_class.step = wrap_step(simulator_class.step)

    def truncate_file(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):  # directories are synced too
            os.ftruncate(descriptor, status.st_size // 2)

    os.fsync = lambda descriptor: record_point("w", before_kill=lambda: truncate_file(descriptor))
    sys.addaudithook(
        lambda event, args: event in FILE_EVENTS and str(output_directory) in str(args[0]) and record_point("f")
    )
    os._exit(main([*arguments, "--out", str(output_directory)]))


def read_outcome(output_directory):
    metrics = [json.loads(line) for line in (output_directory / "metrics.jsonl").read_text().splitlines()]
    return {
        "bytes": [(output_directory / f"{name}.safetensors").read_bytes().hex() for name in ("model", "transitions")],
        "steps": [line["steps"] for line in metrics],
        "replayed_steps": sum(line["replayed_steps"] for line in metrics),
        "env_step_count": Path(f"{output_directory}.log").read_text().count("s"),
        "files": sorted(path.name for path in output_directory.iterdir()),
    }


if __name__ == "__main__":
    arguments, rng, results = sys.argv[1:], np.random.default_rng(0), []
    reference_directory = Path("whole").absolute()
    run_in_child(arguments, reference_directory)
    point_kinds, expected = Path("whole.log").read_text(), read_outcome(reference_directory)
    points = [("s", n) for n in rng.integers(1, expected["env_step_count"], 4)]
    for kind, final_point_count in (("w", 4), ("f", 9)):  # the last ones, which commit the run, and seeded others
        total = point_kinds.count(kind)
        points += [
            (kind, n) for n in (1, 2, *rng.integers(1, total, 3), *range(total - final_point_count + 1, total + 1))
        ]
    for i, (kind, n) in enumerate(points):
        output_directory = Path(f"run-{i}").absolute()
        statuses = [run_in_child(arguments, output_directory, kind, n)]
        for path in output_directory.glob("*.json*"):  # each existing file must parse
            [json.loads(text) for text in (path.read_text().splitlines() if "l" in path.suffix else [path.read_text()])]
        if i % 4 == 0:  # the resumed process is killed too
            run_in_child([*arguments, "--resume"], output_directory, "w", int(rng.integers(1, 6)))
        statuses.append(run_in_child([*arguments, "--resume"], output_directory))
        actual = read_outcome(output_directory)
        is_identical = all(actual[key] == expected[key] for key in ("bytes", "steps", "files"))
        lost_steps = actual["env_step_count"] - expected["env_step_count"]
        results.append(
            {
                "point": f"{kind}{n}",
                "statuses": statuses,
                "is_identical": is_identical,
                "lost_steps": lost_steps,
                "kill_count": 1 + (i % 4 == 0),
                "replayed_steps": actual["replayed_steps"],
            }
        )
    print(json.dumps({"largest_round": int(np.diff([0, *expected["steps"]]).max()), "runs": results}))
