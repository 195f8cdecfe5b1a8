import csv
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import Corridor, StepCountingWrapper, make_counters
from scipy import stats

import flambe_rl as fl
from flambe_rl import analysis
from flambe_rl.baselines import lsvi_ucb, olive
from flambe_rl.cli import main
from flambe_rl.comparison import ALGORITHM_NAMES, results
from flambe_rl.comparison.algorithms import resolve_algorithm

ENV_ID, ENV_ARGS = "flambe_rl/RandomSimplex-v0", {"states": 6, "horizon": 2}
compare = partial(fl.compare, env_args=ENV_ARGS, episodes=30, evaluation_episodes=50, seeds=2)


@pytest.fixture
def disable_plot(monkeypatch):
    monkeypatch.setattr(results, "render_png", lambda *_: b"")


def get_reused_flags(comparison):
    return [cell["reused"] for cell in comparison.cells]


def get_cell_results(comparison):
    return [(cell["algorithm"], cell["mean_return"], cell["episodes"], cell["steps"]) for cell in comparison.cells]


def test_every_name_is_an_algorithm():
    assert [resolve_algorithm(name).__name__.removeprefix("run_") for name in ALGORITHM_NAMES] == [
        name.replace("-", "_") for name in ALGORITHM_NAMES
    ]


def test_results_match_policy_values():
    counters, env = make_counters(), fl.envs.random_simplex(**ENV_ARGS)
    comparison = fl.compare(
        lambda: StepCountingWrapper(fl.envs.random_simplex(**ENV_ARGS), counters), ["olive", "flambe"], steps=300
    )
    evaluation_steps = 6 * (1000 + 1) * 2  # each cell's evaluation replays one episode of this stochastic env
    assert counters["steps"] == sum(cell["steps"] for cell in comparison.cells) + evaluation_steps
    assert all(cell["steps"] <= 300 for cell in comparison.cells)
    exact_values = [analysis.value(env, olive(env, steps=300, seed=seed)) for seed in range(3)]
    returns = [cell["mean_return"] for cell in comparison.cells[:3]]
    np.testing.assert_allclose(returns, exact_values, atol=0.04)
    row = comparison.results[0]
    assert (row["algorithm"], row["seeds"], row["mean_return"]) == ("olive", 3, pytest.approx(np.mean(returns)))
    assert row["mean_return_interval"] == pytest.approx(stats.ttest_1samp(returns, 0).confidence_interval())


def test_default_budget_applies_to_all_algorithms():
    received_budgets = []

    def record_budget(env, **options):
        received_budgets.append((options["episodes"], options["steps"]))
        raise fl.baselines.NotApplicable("it only takes notes")

    fl.compare(ENV_ID, {"a": record_budget, "b": record_budget}, seeds=1)
    assert received_budgets == [(None, 100_000)] * 2


def test_cells_are_reused_only_for_equal_settings(tmp_path, disable_plot):
    run_comparison = partial(compare, ENV_ID, out=tmp_path)
    first = run_comparison("olive", sweep={"seed": [0]})
    extended = run_comparison("olive,lsvi-ucb", seeds=3, sweep={"seed": np.arange(2)})
    assert get_reused_flags(extended) == [True, True] + [False] * 10
    assert extended.cells[0] == first.cells[0] | {"reused": True}
    changes = [{"episodes": 31}, {"steps": 99}, {"horizon": 1}, {"evaluation_episodes": 9}, {"env_args": {"states": 7}}]
    for change in changes:
        assert get_reused_flags(run_comparison("olive", sweep={"seed": [0]}, **change)) == [False] * 2
    for settings, expected in (({"delta": 0.1}, False), ({"delta": 0.2}, False), ({"delta": 0.1}, True)):
        assert get_reused_flags(run_comparison({"olive": partial(olive, **settings)}, seeds=1)) == [expected]


def test_cache_key_depends_on_env_definition(tmp_path, disable_plot, monkeypatch):
    run_comparison = partial(compare, algorithms="olive", out=tmp_path, env_args=None, seeds=1)
    for states, expected in ((5, False), (6, False), (5, True)):
        spec = gym.envs.registration.EnvSpec("Mine-v0", fl.envs.random_simplex, kwargs={"states": states})
        monkeypatch.setitem(gym.registry, "Mine-v0", spec)
        assert (
            get_reused_flags(run_comparison("Mine-v0"))
            == get_reused_flags(run_comparison(lambda n=states: fl.envs.random_simplex(n)))
            == [expected]
        )


def test_interruption_keeps_finished_cells_and_damaged_cells_rerun(tmp_path, disable_plot):
    def interrupt(cell, done_count, total_count):
        if done_count == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(ENV_ID, "olive", seeds=4, out=tmp_path, callback=interrupt)
    truncated_path, edited_path, _ = tmp_path.glob("cell-*.json")
    truncated_path.write_text(truncated_path.read_text()[:50])
    edited_path.write_text(edited_path.read_text().replace('"mean_return": ', '"mean_return": 1'))
    resumed = compare(ENV_ID, "olive", seeds=4, out=tmp_path)
    assert sum(get_reused_flags(resumed)) == 1
    assert get_cell_results(resumed) == get_cell_results(compare(ENV_ID, "olive", seeds=4))


def test_failed_cell_is_reported_and_not_stored(tmp_path, disable_plot):
    def run_failing_algorithm(env, **options):
        return lsvi_ucb(env, features=lambda obs, action, step: np.eye(2)[action * options["seed"] * 9], **options)

    run_comparison = partial(
        compare, Corridor, {"fragile": run_failing_algorithm, "olive": "olive", "uniform": "uniform"}, env_args=None
    )
    comparison = run_comparison(out=tmp_path)
    assert [(row["status"], row["seeds"]) for row in comparison.results] == [
        ("failed", 1),
        ("not applicable", 0),
        ("ok", 2),
    ]
    assert "IndexError" in comparison.failed[0]["reason"] and "in <lambda>" in comparison.failed[0]["traceback"]
    assert "olive: not applicable: it needs finite classes" in str(comparison)
    assert get_reused_flags(run_comparison(out=tmp_path)) == [True, False, True, True, True, True]


def test_results_do_not_depend_on_workers():
    run_comparison = partial(compare, ENV_ID, "witness,lsvi-ucb")
    with ThreadPoolExecutor(3) as threads:
        assert (
            get_cell_results(run_comparison())
            == get_cell_results(run_comparison(workers=2))
            == get_cell_results(run_comparison(executor=threads))
        )


def test_worker_crash_fails_only_its_cell(monkeypatch):
    monkeypatch.setattr("flambe_rl.simulation.pool.MAX_WORKER_FAILURES", 2)

    class ExitOnUnpickle:
        def __reduce__(self):
            return os._exit, (1,)

    comparison = compare(
        ENV_ID, {"fatal": partial(olive, classes=ExitOnUnpickle()), "olive": "olive"}, seeds=1, workers=2
    )
    assert [row["status"] for row in comparison.results] == ["failed", "ok"]


def test_text_is_escaped_in_csv_and_plot(tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Noted-v0", lambda note: fl.envs.random_simplex(**ENV_ARGS))
    monkeypatch.setitem(gym.registry, "Noted-v0", spec)
    notes = ["=1+1", r"$\nonsense{$", -1, float("inf")]
    compare("Noted-v0", {r"@$\frac$": "olive"}, env_args=None, sweep={"note": notes}, out=tmp_path)
    with (tmp_path / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["sweep_note"] for row in rows] == ["'=1+1", notes[1], "-1", "inf"]
    assert rows[0]["algorithm"] == r"'@$\frac$"
    assert float(rows[0]["mean_return_low"]) < float(rows[0]["mean_return"]) < float(rows[0]["mean_return_high"])
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--algorithms olive,ppo", "unknown algorithm 'ppo'; choose from flambe"),
        ("--algorithms olive,olive", "named twice"),
        ("--seeds 0", "seeds must be"),
        ("--episodes 0", "episodes must be"),
        ("--sweep horizon", "KEY=V1,V2"),
        ("--sweep horizon=2,,3", "KEY=V1,V2"),
        ("--sweep horizon=2,2", "twice"),
        ("--sweep horizon=2,0", "the sweep has horizon=0"),
        ("--sweep colour=red,blue", "colour"),
        ("--sweep horizon=2,3 --env-arg horizon=4", "both swept and fixed"),
        ("--sweep horizon=2 --sweep states=4", "only once"),
    ],
)
def test_invalid_options_are_rejected_before_running(options, message, tmp_path, capsys):
    assert main(f"compare {ENV_ID} --algorithms olive {options} --out {tmp_path}/out".split()) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_compare_command_prints_and_stores_results(tmp_path, capsys, disable_plot):
    command_line = (
        f"compare flambe_rl/Lock-v0 --algorithms lsvi-ucb,olive --seeds 2 --sweep horizon=2,3 --out {tmp_path}"
    )
    assert main(f"{command_line} --episodes 150 --json".split()) == 0
    output = json.loads(capsys.readouterr().out)
    assert output == json.loads((tmp_path / "results.json").read_text())
    assert [(row["sweep"]["horizon"], row["mean_return"], row["steps"]) for row in output["results"]] == [
        *[(2, 1, 300), (2, None, None), (3, 1, 450), (3, None, None)]
    ]
    assert main(f"{command_line} --episodes 150".split()) == 0
    stdout, stderr = capsys.readouterr()
    assert stdout.splitlines()[1].split()[:6] == ["lsvi-ucb", "2", "2", "1.000", "150", "300"]
    assert stderr.count("(stored)") == 8


def test_command_exits_with_an_error_after_a_crash(tmp_path, capsys, disable_plot, monkeypatch):
    monkeypatch.setattr(fl.baselines, "witness", lambda env, **_: 1 / 0)
    assert (
        main(f"compare {ENV_ID} --algorithms witness,olive --seeds 1 --episodes 9 --out {tmp_path} --json".split()) == 1
    )
    assert [row["status"] for row in json.loads(capsys.readouterr().out)["results"]] == ["failed", "ok"]
