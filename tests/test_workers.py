import json
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial

import gymnasium as gym
import locks
import pytest
from chain_envs import Chain
from helpers import Corridor, StepCountingWrapper, get_saved_bytes, make_counters

import flambe_rl as fl
from flambe_rl.cli import main
from flambe_rl.simulation.pool import WorkerPool

LAKE_ARGUMENTS = {"env": "FrozenLake-v1", "steps": 1200}
RUNS = {
    "a cap on steps": LAKE_ARGUMENTS,
    "noisy observations": {
        "env": locks.make_disguised_lock("dying terminates", 4, 0),
        "episodes": 900,
        "memory": 2**17,
    },
    "a native vector env": {"env": "flambe_rl/Lock-v0", "env_args": {"horizon": 3}, "episodes": 1500, "steps": 3000},
    "control": {"env": "MountainCar-v0", "horizon": 10, "episodes": 45},
    "a vector env's factory": {"env": lambda: gym.vector.SyncVectorEnv([Corridor] * 3), "episodes": 200},
    "the paper's schedule": {"env": "flambe_rl/RandomBlock-v0", "schedule": fl.Paper(30, 2)},
}


@pytest.fixture(scope="module")
def cluster():
    from distributed import LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 2, "env": {"PYTHONPATH": os.pathsep.join(sys.path)}}
    with LocalCluster(host="127.0.0.1", processes=True, dashboard_address=None, **options) as local_cluster:
        yield local_cluster


def serialize_with_transitions(model, directory):
    model.save(directory / "all.safetensors", transitions=True)
    return (directory / "all.safetensors").read_bytes()


@pytest.mark.parametrize("name", RUNS)
def test_result_does_not_depend_on_the_workers(name, tmp_path):
    expected = serialize_with_transitions(fl.explore(**RUNS[name]), tmp_path)
    for workers in (1, 7):
        with ThreadPoolExecutor(workers) as threads:
            assert serialize_with_transitions(fl.explore(**RUNS[name], executor=threads), tmp_path) == expected


class ExitingCorridor(Corridor):
    """The first process to reach the end kills itself."""

    def __init__(self, marker):
        super().__init__()
        self.marker, self.parent_pid = marker

    def step(self, action):
        result = super().step(action)
        if result[2] and os.getpid() != self.parent_pid and not self.marker.exists():
            self.marker.touch()
            os._exit(1)
        return result


@pytest.mark.filterwarnings("ignore:a worker died")
@pytest.mark.parametrize("kind", ["local", "the user's pool", "dask"])
def test_task_is_retried_after_worker_crash(kind, tmp_path, request):
    arguments = {"env": partial(ExitingCorridor, (tmp_path / "died", os.getpid())), "episodes": 120}
    expected = get_saved_bytes(fl.explore(**arguments), tmp_path)
    if kind == "dask":
        with request.getfixturevalue("cluster").get_client() as client:
            model = fl.explore(**arguments, executor=client.get_executor())
    elif kind == "local":
        model = fl.explore(**arguments, workers=2)
    else:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            model = fl.explore(**arguments, executor=pool)
    assert (tmp_path / "died").exists()
    assert get_saved_bytes(model, tmp_path) == expected


def test_repeated_worker_crashes_raise():
    with pytest.raises(RuntimeError, match="died 5 times"):
        fl.explore(lambda: Corridor(decode_action=lambda action: os._exit(1)), episodes=1, workers=2)


class TwoArgumentError(Exception):
    def __init__(self, joint, angle):
        super().__init__(f"{joint} is at {angle}")


@pytest.mark.parametrize("error", [partial(KeyError, "knee"), partial(TwoArgumentError, "knee", 7)])
def test_env_exception_propagates_with_traceback(error):
    def read_sensor(action):
        raise error()

    with ThreadPoolExecutor(2) as threads, pytest.raises((error.func, RuntimeError), match="knee") as caught:
        fl.explore(lambda: Corridor(decode_action=read_sensor), episodes=50, executor=threads)
    assert "in read_sensor" in "".join(traceback.format_exception(caught.value))


def test_command_on_a_dask_cluster(cluster, tmp_path, capsys):
    command_line = (
        f"explore FrozenLake-v1 --steps 1200 --scheduler {cluster.scheduler_address} --out {tmp_path}/run --json"
    )
    with cluster.get_client() as client, pytest.importorskip("distributed").get_task_stream(client) as tasks:
        assert main(command_line.split()) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 1200
    assert len({task["worker"] for task in tasks.data}) == 2
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == get_saved_bytes(
        fl.explore(**LAKE_ARGUMENTS), tmp_path
    )


SCRIPT = """
import os, gymnasium as gym, flambe_rl as fl

class Coin(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return int(action), float(action == 1 and os.environ.get("JAX_PLATFORMS") == "cpu"), False, False, {}

gym.register("Coin-v0", "__main__:Coin", max_episode_steps=3)
print(round(fl.explore("Coin-v0", episodes=40, workers=2).plan().value))
"""


def test_script_that_registers_its_env_and_has_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    env = {key: value for key, value in os.environ.items() if key != "JAX_PLATFORMS"}
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], env=env, text=True) == "3\n"


COUNTERS = make_counters() | {"open": 0}


class CountedCorridor(StepCountingWrapper):
    def __init__(self):
        super().__init__(Corridor(), COUNTERS)
        COUNTERS["open"] += 1

    def close(self):
        COUNTERS["open"] -= 1


def test_workers_respect_budget_and_close_envs():
    with ThreadPoolExecutor(1) as thread:
        summary = fl.explore(CountedCorridor, steps=501, executor=thread, workers=4).summary
    assert (COUNTERS["steps"], COUNTERS["episodes"], COUNTERS["open"]) == (501, summary.episodes, 0)


@pytest.mark.parametrize("env", [Corridor(), (lambda env: lambda: env)(Corridor())])
def test_workers_need_an_id_or_a_factory(env):
    with pytest.raises(ValueError, match="workers need"):
        fl.explore(env, workers=2)


def test_workers_import_the_ids_module_and_print_to_standard_error(tmp_path):
    (tmp_path / "base.py").write_text(
        "import os, helpers\nSIZE = 3\n"
        "def make():\n    print('hello'), os.write(1, b'native')\n    return helpers.Corridor(size=SIZE)\n"
    )
    (tmp_path / "tuned.py").write_text(
        "import base, gymnasium\nbase.SIZE = 5\ngymnasium.register('Long-v0', 'base:make')"
    )
    command = [sys.executable, "-m", "flambe_rl", "explore", "tuned:Long-v0", "--episodes=99", "--workers=2", "--json"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))["rank"] == 5


class TrackedChain(Chain):
    """Keeps a file in `directory` while it is open. Blocks in the first step that finds the file `block`."""

    def __init__(self, directory):
        super().__init__()
        self.marker_path, self.block_path = directory / f"{uuid.uuid4().hex}.open", directory / "block"
        self.marker_path.touch()

    def step(self, action):
        with suppress(FileNotFoundError):
            self.block_path.unlink()
            time.sleep(60)
            self.block_path.with_name("returned").touch()
        return super().step(action)

    def close(self):
        self.marker_path.unlink(missing_ok=True)


def open_workers(kind, stack, request):
    """The arguments of `explore` for one kind of workers."""
    if kind == "local":
        return {"workers": 2}
    if kind == "dask":
        return {"executor": stack.enter_context(request.getfixturevalue("cluster").get_client()).get_executor()}
    if kind == "threads":
        return {"executor": stack.enter_context(ThreadPoolExecutor(2))}
    return {"executor": stack.enter_context(ProcessPoolExecutor(2, multiprocessing.get_context("spawn")))}


@pytest.mark.parametrize("kind", ["local", "threads", "processes", "dask"])
def test_envs_in_workers_are_closed_after_an_interruption(kind, tmp_path, request):
    def interrupt(progress):
        assert list(tmp_path.glob("*.open"))
        raise KeyboardInterrupt

    with ExitStack() as stack:
        with pytest.raises(KeyboardInterrupt):
            arguments = open_workers(kind, stack, request)
            fl.explore(partial(TrackedChain, tmp_path), steps=2000, callback=interrupt, **arguments)
        assert not list(tmp_path.glob("*.open"))


def test_local_worker_closes_its_envs_when_its_job_is_interrupted(tmp_path):
    def run_job(index):
        if index == 0:
            while not list(tmp_path.glob("*.open")) or (tmp_path / "block").exists():
                time.sleep(0.01)
            raise KeyError
        with closing(TrackedChain(tmp_path)) as env:
            env.step(0)

    (tmp_path / "block").touch()
    with pytest.raises(KeyError), WorkerPool(2) as pool:
        list(pool.map(run_job, range(2)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [None, "threads"])
def test_blocked_step_is_retried_after_step_timeout(kind, tmp_path, request):
    explore = partial(fl.explore, partial(TrackedChain, tmp_path), steps=200)
    expected = get_saved_bytes(explore(), tmp_path)
    (tmp_path / "block").touch()
    with ExitStack() as stack:
        model = explore(step_timeout=0.5, **(open_workers(kind, stack, request) if kind else {}))
    assert not list(tmp_path.iterdir())[1:]  # only the model: no `block`, `returned` or open env
    assert get_saved_bytes(model, tmp_path) == expected


def test_repeated_timeouts_name_step_timeout():
    with ThreadPoolExecutor(1) as executor, pytest.raises(TimeoutError, match=r"step_timeout=0\.05"):
        fl.explore(
            lambda: Corridor(decode_action=lambda _: time.sleep(5)), episodes=1, executor=executor, step_timeout=0.05
        )
    with pytest.raises(ValueError, match="step_timeout runs the env in a worker"):
        fl.explore(Corridor(), step_timeout=1)


def test_async_vector_env_works_in_local_workers_and_is_rejected_on_dask(cluster):
    explore = partial(fl.explore, partial(gym.vector.AsyncVectorEnv, [Chain] * 2, context="spawn"), steps=40)
    assert explore(workers=2).summary.steps > 30
    with cluster.get_client() as client, pytest.raises(ValueError, match="AsyncVectorEnv"):
        explore(executor=client.get_executor())
