"""Replacing, continuing and recovering runs, exports and comparisons without losing or mixing data."""

import importlib
import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from chain_envs import Chain
from gymnasium.envs.registration import WrapperSpec
from run_commands import CommandRunner, read_files

import flambe_rl as fl
from flambe_rl.learning.learner import Learner
from flambe_rl.runs import settings
from flambe_rl.runs.directory import RunDirectory

EXPLORE = "explore Chain-v0 --steps 400 --out run"


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    return CommandRunner(capsys, monkeypatch, tmp_path)


def count_rows(directory="run"):
    return len(RunDirectory(Path(directory)).load_transitions())


def read_settings(directory):
    return json.loads(Path(directory, "run.json").read_text())


def test_start_and_fit_keep_env_args_and_num_envs(cli):
    cli.run_json(f"{EXPLORE} --env-arg shift=1 --env-arg size=4 --num-envs 2")
    cli.run_json("explore Chain-v0 --start run --steps 450 --out continued")
    cli.run_json("fit run --out fitted")
    for directory in ("continued", "fitted"):
        stored = read_settings(directory)
        assert (stored["env"], stored["env_args"], stored["num_envs"]) == ("Chain-v0", ["shift=1", "size=4"], 2)
        assert cli.run_json(f"evaluate {directory} --episodes 3")["mean_return"] == 1
    with pytest.warns(UserWarning, match="another value of shift, horizon"):
        cli.run_json("explore Chain-v0 --start run --steps 450 --env-arg shift=2 --env-arg horizon=9 --out changed")
    assert read_settings("changed")["env_args"] == ["shift=2", "size=4", "horizon=9"]
    assert "num_envs was 2" in cli.run_failing(f"{EXPLORE} --resume --num-envs 3")


def test_later_commands_default_to_num_envs_of_run(cli):
    open_envs = set()

    class ExclusiveChain(Chain):
        def __init__(self):
            assert not open_envs, "a second instance was constructed"
            super().__init__()
            open_envs.add(self)

        def close(self):
            open_envs.discard(self)

    cli.register_env("Chain-v0", ExclusiveChain)
    cli.run_json(f"{EXPLORE} --num-envs 1")
    cli.run_json("evaluate run --episodes 3")
    cli.run_json("audit run --episodes 40")
    assert "second instance" in cli.run_failing("evaluate run --num-envs 2")


@pytest.mark.parametrize("remaining_steps", [100, 1000], ids=["unfinished", "finished"])
def test_run_of_other_spaces_is_rejected(cli, remaining_steps):
    cli.run(EXPLORE, remaining_steps=remaining_steps)
    for command_line in (
        "explore Taxi-v4 --start run --steps 600",
        "fit run --env Taxi-v4",
        "fit run --env-arg size=9",
    ):
        assert "the data have Discrete(6)" in cli.run_failing(f"{command_line} --out other")
    assert not Path("other").exists()


def test_model_of_other_spaces_is_rejected():
    with pytest.raises(ValueError, match=r"Discrete\(7\).*Discrete\(6\)"):
        fl.explore(lambda: Chain(size=7), start=fl.explore(Chain, steps=50), steps=100)


def test_fit_does_not_load_model(cli):
    cli.run_json(EXPLORE)
    Path("run/model.safetensors").write_bytes(b"damaged")
    assert cli.run_json("fit run --out fitted")["transitions"] == count_rows()


def test_resume_does_not_fit_start_data(cli, monkeypatch):
    cli.run_json("explore Chain-v0 --steps 100 --out first")
    cli.run_failing(f"{EXPLORE} --start first", remaining_steps=100)
    rounds, update = [], Learner.update_model

    def record_round(self, round_index, **options):
        rounds.append(round_index)
        update(self, round_index, **options)

    monkeypatch.setattr(Learner, "update_model", record_round)
    cli.run_json(f"{EXPLORE} --start first --resume")
    assert min(rounds) > 0


@pytest.mark.parametrize("options", ["--overwrite --seed 1", "--start run --seed 1"])
def test_failed_replacements_preserve_unfinished_run(cli, options):
    cli.run_failing(EXPLORE, remaining_steps=150)
    expected_files, expected_row_count = read_files("run"), count_rows()
    cli.run_failing(f"{EXPLORE} {options}", remaining_steps=0)
    assert count_rows() == expected_row_count
    cli.run_failing(f"{EXPLORE} {options}", remaining_steps=250)
    assert read_files("run").items() >= expected_files.items()
    assert (count_rows() > expected_row_count) if "--start" in options else (count_rows() == expected_row_count)
    shutil.copytree("run", "copy")
    assert cli.run_json("explore Chain-v0 --out run --resume")["seed"] == 1
    assert cli.run_json("explore Chain-v0 --out copy --resume --seed 0")["seed"] == 0
    assert sorted(read_files("run")) == ["metrics.jsonl", "model.safetensors", "run.json", "transitions.safetensors"]


def test_failed_resume_preserves_partial_round_transitions(cli):
    cli.run_failing(f"{EXPLORE} --num-envs 1", remaining_steps=150)
    expected_row_count = count_rows()
    max(Path("run/checkpoints").iterdir()).unlink()
    cli.run_failing(f"{EXPLORE} --resume", remaining_steps=0)
    assert count_rows() == expected_row_count


def snapshot_at_each_file_operation(directory, monkeypatch):
    """Copies `directory` before each rename and removal. A copy is what SIGKILL at that point would leave."""
    snapshots = []

    def wrap_operation(operation):
        def copy_then_operate(*args, **kwargs):
            snapshots.append(shutil.copytree(directory, Path(f"snapshot-{len(snapshots)}")))
            return operation(*args, **kwargs)

        return copy_then_operate

    for name in ("rename", "replace", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))
    return snapshots


@pytest.mark.parametrize("remaining_steps", [150, 1000], ids=["unfinished", "finished"])
@pytest.mark.parametrize("command_line", ["explore Chain-v0 --steps 20", "fit small"])
def test_replacement_is_atomic_at_each_file_operation(cli, command_line, remaining_steps):
    def read_state(directory):
        run = RunDirectory(Path(directory))
        return run.read_settings()["seed"], run.load_latest_model().summary.seed, len(run.load_transitions())

    cli.run_json("explore Chain-v0 --steps 20 --out small")
    cli.run(EXPLORE, remaining_steps=remaining_steps)
    Path("run/report.html").write_text("the earlier report")
    old_files = read_files("run")
    with pytest.MonkeyPatch.context() as patch:
        snapshots = snapshot_at_each_file_operation("run", patch)
        cli.run_json(f"{command_line} --out run --overwrite --seed 1")
    new_files, new_state = read_files("run"), read_state("run")
    assert "report.html" not in new_files
    commit_flags = [RunDirectory(snapshot).read_settings()["seed"] == 1 for snapshot in snapshots]
    assert commit_flags == sorted(commit_flags) and len(set(commit_flags)) == 2
    for snapshot, is_committed in zip(snapshots, commit_flags, strict=True):
        assert not is_committed or read_state(snapshot) == new_state
        with RunDirectory(snapshot).lock_for_writing():  # the next writer
            files = read_files(snapshot)
        assert (files == new_files) if is_committed else (files.items() >= old_files.items())


@pytest.mark.parametrize("history", ["fresh", "resumed", "start"])
def test_any_one_damaged_checkpoint_gives_same_model(cli, history):
    command_line = "explore Chain-v0 --steps 120 --seed 4"
    if history == "start":
        cli.run_json("explore Chain-v0 --steps 30 --out first")
        command_line += " --start first"
    cli.run_json(f"{command_line} --out expected")
    cli.run_failing(f"{command_line} --out run", remaining_steps=40)
    if history == "resumed":
        cli.run_failing(f"{command_line} --out run --resume", remaining_steps=30)
    paths = sorted(Path("run/checkpoints").iterdir())
    last_series = [path for path in paths if path.name[:8] == paths[-1].name[:8]]
    for path, is_removed in [(paths[0], False), *itertools.product(last_series[:2], (False, True))]:
        shutil.rmtree("copy", ignore_errors=True)
        damaged_path = shutil.copytree("run", Path("copy")) / "checkpoints" / path.name
        damaged_path.unlink() if is_removed else damaged_path.write_bytes(path.read_bytes()[:100])
        if is_removed and path == paths[-1]:
            continue  # this is indistinguishable from an earlier interruption
        with pytest.warns(UserWarning, match="damaged"):
            cli.run_json("explore Chain-v0 --out copy --resume")
        assert read_files("copy")["model.safetensors"] == read_files("expected")["model.safetensors"]


def test_new_default_class_does_not_affect_unfinished_run(cli, monkeypatch):
    cli.run_json("explore Chain-v0 --steps 400 --out expected")
    cli.run_failing(EXPLORE, remaining_steps=150)
    monkeypatch.setattr(settings, "DEFAULT_CLASSES", (fl.Neural(hidden=4), *settings.DEFAULT_CLASSES))
    assert set(RunDirectory(Path("run")).load_latest_model().summary.classes) <= {fl.Tabular().name, "none"}
    cli.run_json(f"{EXPLORE} --resume")
    assert read_files("run")["model.safetensors"] == read_files("expected")["model.safetensors"]


def test_export_rejects_unknown_suffix_and_replaces_only_with_complete_data(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    cli.run_json(EXPLORE)
    for name in ("data.csv", "data.npy", "data.tar.gz"):
        assert all(word in cli.run_failing(f"export run {name}") for word in (".npz", "Minari"))
        assert not Path(name).exists()
    cli.run_json("explore Chain-v0 --steps 20 --out small")
    cli.run_json("export small chain-v0")
    old_contents = set(read_files("chain-v0").values())
    with pytest.MonkeyPatch.context() as patch:
        snapshots = snapshot_at_each_file_operation("chain-v0", patch)
        cli.run_json("export run chain-v0 --overwrite")
    assert len(fl.Transitions.load("chain-v0")) == count_rows()
    for snapshot in snapshots:
        files = read_files(snapshot)
        assert set(files.values()) >= old_contents or files.items() >= read_files("chain-v0").items()
    assert "not empty" in cli.run_failing("export run small --overwrite")


class ConstantReward(gym.Env):
    """Pays the first value of `rewards` at every step."""

    observation_space, action_space, horizon = gym.spaces.Discrete(2), gym.spaces.Discrete(2), 4

    def __init__(self, rewards):
        self.reward = next(iter(rewards.values()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return int(action), self.reward, False, False, {}


def compare_once(env, **options):
    cell = fl.compare(env, ["uniform"], seeds=1, steps=16, evaluation_episodes=2, out="results", **options).cells[0]
    return cell["mean_return"], cell["reused"]


def test_compare_distinguishes_key_order_and_registered_wrappers(cli):
    cli.register_env("Constant-v0", ConstantReward)
    env_args = {"rewards": {"day": 1.0, "night": 3.0}}
    assert [compare_once("Constant-v0", env_args=env_args) for _ in range(2)] == [(4, False), (4, True)]
    assert compare_once("Constant-v0", env_args={"rewards": {"night": 3.0, "day": 1.0}}) == (12, False)
    clip_reward = WrapperSpec("ClipReward", "gymnasium.wrappers:ClipReward", {"min_reward": 2.0, "max_reward": 5.0})
    cli.register_env("Constant-v0", ConstantReward, additional_wrappers=(clip_reward,))
    assert compare_once("Constant-v0", env_args=env_args) == (8, False)


def test_compare_distinguishes_source_code(cli, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("reward_factory.py").write_text(
        f"import reward_constants\nfrom {__name__} import ConstantReward\n"
        "def make_env():\n    return ConstantReward({'day': reward_constants.REWARD})\n"
    )
    cli.register_env("Constant-v0", "reward_factory:make_env")
    for reward, is_reused in ((1.0, False), (2.0, False), (1.0, True)):
        Path("reward_constants.py").write_text(f"REWARD = {reward}\n")
        importlib.invalidate_caches()
        importlib.reload(importlib.import_module("reward_constants"))
        factory = importlib.import_module("reward_factory").make_env
        assert compare_once(factory) == compare_once("Constant-v0") == (4 * reward, is_reused)
