import json
import sys
from pathlib import Path

import pytest

from flambe_rl.cli import main
from flambe_rl.runs.env_args import parse_env_args

EXPLORE_LAKE = "explore FrozenLake-v1 --env-arg is_slippery=false --env-arg map_name=4x4 --steps 3000"


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda command_line: (main(command_line.split()), *capsys.readouterr())


def test_explore_plan_evaluate(run_command):
    status, stdout, stderr = run_command(f"{EXPLORE_LAKE} --out lake --json")
    assert (status, json.loads(stdout)["steps"]) == (0, 3000)
    assert all(word in stderr for word in ("episodes", "depth", "likelihood"))
    assert json.loads(run_command("plan lake --json")[1])["predicted_return"] == pytest.approx(1)
    assert json.loads(run_command("evaluate lake --episodes 1 --json")[1])["mean_return"] == 1
    assert run_command("evaluate lake")[1].split("\n")[0].split() == ["mean", "return", "1"]


def test_reward_file_may_print(run_command):
    run_command(f"{EXPLORE_LAKE} --out lake")
    Path("my.py").write_text("print('hello')\ndef corner(obs, action, next_obs, step):\n    return next_obs == 3\n")
    result = json.loads(run_command("evaluate lake --reward my.py:corner --episodes 3 --json")[1])
    assert (result["mean_return"], result["predicted_return"]) == pytest.approx((98, 98), abs=1e-3)
    assert "no function named other" in run_command("plan lake --reward my.py:other")[2]


def test_env_module_is_imported_from_working_directory(run_command):
    Path("my_envs.py").write_text("import gymnasium, helpers\ngymnasium.register('Mine-v0', helpers.Corridor)\n")
    assert run_command("explore my_envs:Mine-v0 --episodes 100 --out mine")[0] == 0
    assert json.loads(run_command("evaluate mine --episodes 2 --json")[1])["mean_return"] == 1


def test_run_is_overwritten_only_with_overwrite_flag(run_command):
    run_command(f"{EXPLORE_LAKE} --out lake")
    original_bytes = Path("lake/model.safetensors").read_bytes()
    assert run_command(f"{EXPLORE_LAKE} --out lake --seed 1")[0] == 1
    assert run_command("explore Nothing-v0 --out lake --overwrite")[0] == 1
    assert Path("lake/model.safetensors").read_bytes() == original_bytes
    assert run_command(f"{EXPLORE_LAKE} --out lake --seed 1 --overwrite")[0] == 0
    assert Path("lake/model.safetensors").read_bytes() != original_bytes
    assert [json.loads(run_command(f"{EXPLORE_LAKE} --json")[1])["run"] for _ in "12"] == [
        "runs/FrozenLake-v1",
        "runs/FrozenLake-v1-2",
    ]


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("explore Nothing-v0", "Nothing"),
        ("explore Pendulum-v1", "DiscretizeAction"),
        ("explore CliffWalking-v1", "horizon"),
        ("explore FrozenLake-v1 --episodes 0", "episodes"),
        ("explore FrozenLake-v1 --episodes many", "--episodes"),
        ("explore FrozenLake-v1 --env-arg slippery", "KEY=VALUE"),
        ("explore FrozenLake-v1 --env-arg icy=1", "icy"),
        ("explore FrozenLake-v1 --out file/run", "file is a file"),
        ("explore", "ENV"),
        ("plan nowhere", "nowhere is not a run directory"),
        ("evaluate nowhere --reward my.py", "FILE.py:FUNCTION"),
    ],
)
def test_errors_are_one_line_and_create_no_files(command_line, cause, run_command):
    Path("file").touch()
    status, stdout, stderr = run_command(f"{command_line} --json")
    assert (status > 0, stdout, stderr.count("\n")) == (True, "", 1)
    assert cause in stderr
    assert list(Path().iterdir()) == [Path("file")]


def test_env_args_are_typed():
    pairs = ["a=10", "b=False", "c=8x8", "d=0.5", "e=true", "f=['SF', 'FG']", "g=x=y", "h="]
    values = [10, False, "8x8", 0.5, True, ["SF", "FG"], "x=y", ""]
    assert parse_env_args(pairs) == dict(zip("abcdefgh", values, strict=True))


@pytest.mark.parametrize("command", ["", "explore", "plan", "evaluate"])
def test_help(command, run_command):
    status, stdout, _ = run_command(f"{command} --help")
    assert status == 0
    assert ("--json" if command else "explore") in stdout


def test_audit(run_command):
    run_command("explore FrozenLake-v1 --steps 60 --out lake")
    result = json.loads(run_command("audit lake --json")[1])
    assert result["flagged"]
    assert set(result["steps"][0]["backup_error"]) == {"mean", "low", "high"}
    assert all(text in run_command("audit lake")[1] for text in ("predicted reach", "±", "under-trained"))


@pytest.mark.parametrize("name", ["lake.npz", "minari-lake"])
def test_export_fit_evaluate(name, run_command):
    run_command(f"{EXPLORE_LAKE} --out lake")
    assert [run_command(f"export lake {name}")[0] for _ in "12"] == [0, 1]
    assert json.loads(run_command(f"fit {name} --out blind --json")[1])["transitions"] == 3000
    assert json.loads(run_command("plan blind --json")[1])["predicted_return"] == pytest.approx(1)
    assert "fit it with --env" in run_command("evaluate blind")[2]
    run_command(f"fit {name} --out known --env FrozenLake-v1 --env-arg is_slippery=False")
    assert json.loads(run_command("evaluate known --episodes 2 --json")[1])["mean_return"] == 1


def test_start_continues_finished_and_failed_runs(run_command):
    Path("flaky.py").write_text(
        "import gymnasium, helpers, itertools\ncalls = itertools.count()\n"
        "gymnasium.register('Flaky-v0', "
        "lambda: helpers.Corridor(encode_position=lambda p: 9 if next(calls) == 200 else p))\n"
    )
    status, _, stderr = run_command("explore flaky:Flaky-v0 --steps 400 --out run")
    assert status == 1
    assert stderr.splitlines()[-1].endswith("kept in run; go on with --resume")
    assert (
        json.loads(run_command("explore flaky:Flaky-v0 --steps 400 --out run --start run --json")[1])["transitions"]
        > 500
    )
    assert (
        json.loads(run_command("explore flaky:Flaky-v0 --steps 500 --out more --start run --json")[1])["steps"] == 500
    )
