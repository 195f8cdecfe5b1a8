import itertools
import json
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import jax
import locks
import numpy as np
import pytest
from helpers import Corridor, get_saved_bytes

import flambe_rl as fl
from flambe_rl.cli import main
from flambe_rl.runs.directory import RunDirectory

LOCK_ARGUMENTS = {"env": "flambe_rl/Lock-v0", "env_args": {"horizon": 3, "actions": 3}}
LAKE_ARGUMENTS = {"env": "FrozenLake-v1", "steps": 1500, "horizon": 20}


class StopRunError(Exception):
    pass


def stop_run(progress):
    raise StopRunError


def run_first_round(**arguments):
    """A run that stops after its first round."""
    with pytest.raises(StopRunError):
        fl.explore(**arguments, callback=stop_run)


def make_periodic_stop(round_interval):
    def callback(progress):
        if progress.round % round_interval == 0:
            raise StopRunError

    return callback


@pytest.mark.parametrize(
    "command_line",
    [
        "explore flambe_rl/Lock-v0 --env-arg horizon=3 --env-arg actions=3 --episodes 150 --rank 2",
        "explore FrozenLake-v1 --horizon 10 --episodes 100",
    ],
)
def test_runs_killed_at_many_points_resume_to_the_same_bytes(command_line, tmp_path):
    command = [sys.executable, Path(__file__).with_name("kill_and_resume.py"), *command_line.split()]
    results = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    assert len(results["runs"]) > 20
    for run in results["runs"]:
        assert (run["statuses"], run["is_identical"]) == ([-signal.SIGKILL, 0], True), run
        assert 0 <= run["lost_steps"] <= run["replayed_steps"] <= run["kill_count"] * results["largest_round"], run
    assert any(run["lost_steps"] for run in results["runs"])


@dataclass(frozen=True)
class Shift:
    offset: np.ndarray


@dataclass(frozen=True)
class ShiftSampler(fl.Sampler):
    shift: Shift

    def features(self, x):
        return np.ones((len(x), 3, 1))

    def sample(self, x, action, rng):
        return x + self.shift.offset, np.zeros(len(x), bool)


class ShiftClass(fl.FunctionClass):
    def fit(self, data, context):
        return ShiftSampler(Shift((data.x_next - data.x).mean(0)))


def make_noisy_frame_corridor():
    images = np.random.default_rng(0).integers(50, 200, (5, 300))
    env = Corridor(gym.spaces.Box(0, 255, (300,), np.uint8))
    env.encode_position = lambda p: (images[p] + env.np_random.normal(0, 5, 300)).astype(np.uint8)
    return env


RUNS = {
    "thinned": lambda: {**LOCK_ARGUMENTS, "episodes": 3000, "memory": 2**17},
    "default classes": lambda: {"env": locks.make_disguised_lock("noise 0.2", 3, 0), "episodes": 500},
    "mlp": lambda: {**LOCK_ARGUMENTS, "episodes": 150, "classes": fl.Neural(hidden=8)},
    "own encoder": lambda: {
        **LOCK_ARGUMENTS,
        "episodes": 100,
        "classes": fl.Neural(encoder=eqx.nn.Linear(8, 4, key=jax.random.key(0))),
    },
    "own class": lambda: {**LOCK_ARGUMENTS, "episodes": 100, "classes": ShiftClass()},
    "factored": lambda: {"env": "flambe_rl/RandomSimplex-v0", "env_args": {"horizon": 2}, "episodes": 700},
    "control": lambda: {"env": "MountainCar-v0", "horizon": 40, "steps": 400},
    "prototypes": lambda: {"env": make_noisy_frame_corridor, "episodes": 150},
    "paper": lambda: {**LOCK_ARGUMENTS, "schedule": fl.Paper(40, 3), "classes": fl.Gaussian(), "planner": fl.Simplex()},
    "level by level": lambda: {**LOCK_ARGUMENTS, "schedule": fl.LevelByLevel(100)},
    "an env object": lambda: {"env": Corridor(), "episodes": 200},
    "from a model": lambda: {**LAKE_ARGUMENTS, "start": fl.explore(**LAKE_ARGUMENTS | {"steps": 700})},
}


@pytest.mark.parametrize("name", RUNS)
def test_repeatedly_interrupted_run_equals_uninterrupted_run(name, tmp_path):
    arguments = RUNS[name]()
    uninterrupted = fl.explore(**arguments, seed=3)
    for stop_count in itertools.count():  # noqa: B007
        try:
            model = fl.explore(**arguments, seed=3, out=tmp_path / "run", resume=True, callback=make_periodic_stop(2))
            break
        except StopRunError:
            pass
    assert stop_count >= 2
    reloaded = fl.explore(**arguments, seed=3, out=tmp_path / "run", resume=True, callback=stop_run)
    expected = get_saved_bytes(uninterrupted, tmp_path)
    assert get_saved_bytes(model, tmp_path) == get_saved_bytes(reloaded, tmp_path) == expected
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == expected
    assert len(reloaded.transitions) == len(uninterrupted.transitions)


@pytest.mark.parametrize("error", [RuntimeError("the arm is stuck"), KeyboardInterrupt()])
def test_resume_after_env_error(error, tmp_path):
    calls = itertools.count()

    def encode_position(position):
        if position == 2 and next(calls) == 90:  # some steps into a round
            raise error
        return position

    arguments = {"env": lambda: Corridor(encode_position=encode_position), "episodes": 300}
    with pytest.raises(type(error)) as caught:
        fl.explore(**arguments, out=tmp_path / "run")
    directory = RunDirectory(tmp_path / "run")
    assert len(directory.load_transitions()) == len(caught.value.transitions) > directory.read_metrics()[-1]["steps"]
    assert directory.load_latest_model().summary.steps == directory.read_metrics()[-1]["steps"]
    resumed = fl.explore(**arguments, out=directory.path, resume=True)
    assert get_saved_bytes(resumed, tmp_path) == get_saved_bytes(fl.explore(**arguments), tmp_path)


@pytest.mark.parametrize("max_file_bytes", [100, 9000, 20_000, 60_000])
def test_resume_after_full_disk(max_file_bytes, tmp_path):
    arguments, limits = {**LOCK_ARGUMENTS, "episodes": 400}, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match=str(tmp_path)):
            fl.explore(**arguments, out=tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    resumed = fl.explore(**arguments, out=tmp_path / "run", resume=True)
    assert get_saved_bytes(resumed, tmp_path) == get_saved_bytes(fl.explore(**arguments), tmp_path)


def test_second_writer_is_rejected(tmp_path, capsys):
    def start_second_writer(progress):
        assert main(["explore", "FrozenLake-v1", "--out", str(tmp_path), "--resume"]) == 1
        raise StopRunError

    with pytest.raises(StopRunError):
        fl.explore(**LAKE_ARGUMENTS, out=tmp_path, callback=start_second_writer)
    assert "another run is writing" in capsys.readouterr().err


@pytest.fixture(scope="module", params=[run_first_round, fl.explore], ids=["unfinished", "finished"])
def lake_run_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lake")
    request.param(**LAKE_ARGUMENTS, out=directory)
    return directory


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"steps": 1600},
        {"episodes": 1000},
        {"horizon": 21},
        {"env": "FrozenLake8x8-v1"},
        {"env_args": {"is_slippery": False}},
        {"rank": 3},
        {"planner": fl.Simplex()},
        {"classes": fl.Tabular()},
        {"schedule": fl.Adaptive(9)},
        {"memory": 2**20},
    ],
    ids=lambda change: min(change),
)
def test_conflicting_settings_are_rejected_and_change_nothing(change, lake_run_directory, tmp_path):
    shutil.copytree(lake_run_directory, tmp_path, dirs_exist_ok=True)
    original_files = {path: path.read_bytes() for path in tmp_path.rglob("[!.]*.*")}
    with pytest.raises(ValueError, match=f"{min(change)} was"):
        fl.explore(**LAKE_ARGUMENTS | change, out=tmp_path, resume=True)
    with pytest.raises(FileExistsError):
        fl.explore(**LAKE_ARGUMENTS, out=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("[!.]*.*")} == original_files


def test_command_resumes_a_library_run_without_repeating_its_options(tmp_path, capsys):
    arguments = {
        **LAKE_ARGUMENTS,
        "env_args": {"map_name": "8x8", "is_slippery": np.False_},
        "seed": 5,
        "planner": fl.Simplex(),
    }
    run_first_round(**arguments, out=tmp_path / "run")
    assert main(["plan", str(tmp_path / "run")]) == 1
    assert "has not finished" in capsys.readouterr().err
    assert main(["explore", "FrozenLake-v1", "--out", str(tmp_path / "run"), "--resume", "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout)["replayed_steps"] > 0
    assert "device: " in stderr
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == get_saved_bytes(fl.explore(**arguments), tmp_path)


def test_overwritten_run_is_intact_until_commit(tmp_path):
    fl.explore(**LAKE_ARGUMENTS, out=tmp_path)
    original_files = {path: path.read_bytes() for path in tmp_path.glob("[!.]*.*")}
    run_first_round(**LAKE_ARGUMENTS, seed=1, out=tmp_path, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*.*")} == original_files
    fl.explore("FrozenLake-v1", out=tmp_path, resume=True)
    assert RunDirectory(tmp_path).read_settings()["seed"] == RunDirectory(tmp_path).load_model().summary.seed == 1


def test_checkpoints_are_incremental(tmp_path):
    sizes = {}
    model = fl.explore(
        "flambe_rl/Lock-v0",
        env_args={"horizon": 12},
        episodes=4000,
        out=tmp_path,
        callback=lambda _: sizes.update({path: path.stat().st_size for path in (tmp_path / "checkpoints").iterdir()}),
    )
    assert len(sizes) == 1 + len(model.summary.history) > 10
    assert sum(sizes.values()) < 3 * sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("damage", ["cut", "remove"])
def test_resume_after_damaged_checkpoint(damage, tmp_path):
    arguments = {**LOCK_ARGUMENTS, "episodes": 600}
    with pytest.raises(StopRunError):
        fl.explore(**arguments, out=tmp_path, callback=lambda progress: progress.round == 2 and stop_run(progress))
    checkpoint_path = sorted((tmp_path / "checkpoints").iterdir())[2]
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-9]) if damage == "cut" else checkpoint_path.unlink()
    with pytest.warns(UserWarning, match="is damaged"):
        resumed = fl.explore(**arguments, out=tmp_path, resume=True)
    assert get_saved_bytes(resumed, tmp_path) == get_saved_bytes(fl.explore(**arguments), tmp_path)


def test_user_files_are_preserved(tmp_path):
    user_paths = [
        tmp_path / name for name in ("notes.txt", "checkpoints/2024-01-05.safetensors", "checkpoints/ppo/best.pt")
    ]
    for path in user_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    run_first_round(**LAKE_ARGUMENTS, out=tmp_path)
    fl.explore(**LAKE_ARGUMENTS, out=tmp_path, resume=True)
    assert [path.read_text() for path in user_paths] == ["mine"] * 3
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


class Terrain:
    def __init__(self, slope):
        self.slope = slope


@pytest.mark.parametrize("make_value", [Terrain, lambda value: np.pad([[value]], 30), lambda value: {"a": [{value}]}])
def test_env_args_with_similar_repr_are_distinguished(make_value, tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Any-v0", gym.envs.registration.EnvSpec("Any-v0", lambda extra: Corridor()))
    arguments = {"env": "Any-v0", "episodes": 60, "out": tmp_path}
    run_first_round(**arguments, env_args={"extra": make_value(1)})
    with pytest.raises(ValueError, match="env_args was"):
        fl.explore(**arguments, env_args={"extra": make_value(2)}, resume=True)
    assert fl.explore(**arguments, env_args={"extra": make_value(1)}, resume=True).summary.episodes == 60
