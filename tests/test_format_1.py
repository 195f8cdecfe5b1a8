"""Files that release 0.1.0 wrote load whole, and its checkpoints resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stored_cases import UNFINISHED_RUNS, CountTable, make_dict_chain, make_encoder

import flambe_rl as fl
from flambe_rl.cli import main
from flambe_rl.runs.directory import RunDirectory

FORMAT_1 = Path(__file__).parent / "data" / "format-1"


@pytest.mark.parametrize(("name", "expected"), json.loads((FORMAT_1 / "expected.json").read_text()).items())
def test_format_1_models_give_recorded_outputs(name, expected):
    model = fl.load(FORMAT_1 / name, like=[CountTable, make_encoder()])
    policy, obs = model.plan(), model.codec.decode(model.mdp.start.x[:3])
    action = policy.batch(obs, 0)
    assert (model.rank, model.summary.steps, action.tolist()) == tuple(map(expected.get, ("rank", "steps", "actions")))
    assert policy.value == pytest.approx(expected["value"], rel=1e-4)
    assert model.features(obs, action, 0).max(1) == pytest.approx(expected["largest_feature"], abs=1e-4)


def test_format_1_run_directory_works_with_commands(tmp_path, capsys):
    def run_command(command_line):
        assert main([*command_line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    run_directory = shutil.copytree(FORMAT_1 / "run", tmp_path / "old")
    lock_arguments = "flambe_rl/Lock-v0 --env-arg horizon=2 --env-arg actions=2"
    assert run_command(f"evaluate {run_directory} --episodes 50")["mean_return"] == 1
    assert run_command(f"export {run_directory} {tmp_path}/old.npz")["transitions"] == 300
    assert (
        run_command(f"explore {lock_arguments} --episodes 200 --start {run_directory} --out {tmp_path}/more")[
            "transitions"
        ]
        > 300
    )


@pytest.mark.filterwarnings("ignore:the run began on another device or versions")
def test_checkpoints_of_format_version_1_keep_their_data_and_resume(tmp_path):
    directory = RunDirectory(shutil.copytree(FORMAT_1 / "unfinished", tmp_path / "run"))
    stored_transitions = directory.load_transitions()
    model = fl.explore("flambe_rl/Lock-v0", out=directory.path, resume=True)
    assert (len(stored_transitions), model.summary.episodes) == (64, 150)
    np.testing.assert_array_equal(model.transitions.next_obs[: len(stored_transitions)], stored_transitions.next_obs)
    assert model.plan().value > 0.95


EXPECTED_SUMS = json.loads((FORMAT_1 / "expected-data.json").read_text())


def compute_column_sums(transitions):
    log = transitions.log
    columns = {"obs": log.observations[log.source_index], "next_obs": log.observations[log.target_index]}
    columns |= {name: getattr(log, name) for name in ("action", "reward", "terminated", "step")}
    return {"rows": len(transitions), **{name: column.sum(dtype=float) for name, column in columns.items()}}


@pytest.mark.parametrize("name", ["export.npz", "export-minari"])
def test_exports_load_with_their_spaces(name):
    transitions = fl.Transitions.load(FORMAT_1 / name)
    assert compute_column_sums(transitions) == pytest.approx(EXPECTED_SUMS[name])
    assert transitions.observation_space == make_dict_chain().observation_space


@pytest.mark.filterwarnings("ignore:the run began on another device or versions")
@pytest.mark.parametrize("name", UNFINISHED_RUNS)
def test_checkpoints_of_each_kind_keep_their_data_and_resume(name, tmp_path):
    directory = RunDirectory(shutil.copytree(FORMAT_1 / f"unfinished-{name}", tmp_path / "run"))
    assert compute_column_sums(directory.load_transitions()) == pytest.approx(EXPECTED_SUMS[f"unfinished-{name}"])
    arguments, metrics = UNFINISHED_RUNS[name](), directory.read_metrics()
    model = fl.explore(**arguments, out=directory.path, resume=True)
    assert directory.read_metrics()[: len(metrics)] == metrics  # with their times, so these rounds were not run again
    assert fl.evaluate(model.plan(), arguments["env"], env_args=arguments.get("env_args")).mean_return > 0.95
