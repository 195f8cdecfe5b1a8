"""The same runs on the CPU and on JAX's default device, and whether each is bitwise reproducible."""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import locks
from common import Table, filter_names
from loky import ProcessPoolExecutor
from tasks import TASKS, Trial, measure_opening_rate

import flambe_rl as fl
from flambe_rl.device import get_device_name


def make_convolutional_trial(seed):
    env = locks.make_disguised_lock("16×16 RGB, 3 live states", 4, seed)
    arguments = {"env": env, "episodes": 3000, "classes": fl.Neural(encoder="conv")}
    return Trial(arguments, lambda model: measure_opening_rate(model.plan(), env, seed, 500))


TRIALS = {
    **{name: TASKS[name].make_trial for name in ("MountainCar-v0", "simplex lock, H=30")},
    "image lock, H=4, convolutional encoder": make_convolutional_trial,
}


def interrupt_run(progress):
    if progress.round == 5:
        raise KeyboardInterrupt


def measure_run(name, seed, is_interrupted):
    """With `is_interrupted`, the run is interrupted after round 5 and resumed with two workers."""
    trial, start = TRIALS[name](seed), time.perf_counter()
    with tempfile.TemporaryDirectory() as output_directory:
        with suppress(KeyboardInterrupt):
            model = fl.explore(
                **trial.arguments, seed=seed, out=output_directory, callback=interrupt_run if is_interrupted else None
            )
        if is_interrupted:
            model = fl.explore(**trial.arguments, seed=seed, out=output_directory, resume=True, workers=2)
        seconds, digest = (
            time.perf_counter() - start,
            hashlib.sha256(Path(output_directory, "model.safetensors").read_bytes()),
        )
    return get_device_name(), trial.score(model), seconds, digest.digest()


def measure_in_new_process(platforms, *arguments):
    with ProcessPoolExecutor(1, env={"JAX_PLATFORMS": platforms, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}) as pool:
        return pool.submit(measure_run, *arguments).result()


def main(options):
    table = Table("task", "device", "result", "wall s", "same bytes after a resume with workers")
    for name in filter_names(options, TRIALS):
        for platforms in ["cpu"] if get_device_name() == "cpu" else ["cpu", os.environ.get("JAX_PLATFORMS", "")]:
            device_name, score, seconds, digest = measure_in_new_process(platforms, name, options.first_seed, False)
            is_identical = measure_in_new_process(platforms, name, options.first_seed, True)[3] == digest
            table.print_row(name, device_name, score, seconds, "yes" if is_identical else "no")
            table.has_missed_target |= not is_identical
    return table.has_missed_target
