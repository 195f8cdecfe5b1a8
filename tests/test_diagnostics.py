import json
from dataclasses import replace
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
from memory_envs import HiddenStateEnv, make_cart_pole_without_velocities

import flambe_rl as fl
from flambe_rl.cli import main
from flambe_rl.diagnostics.witness import measure_dependence, sum_window
from flambe_rl.report.verdict import assess_prediction


def log_uniform_actions(env, step_count, seed=0, action_count=None):
    rng, rows = np.random.default_rng(seed), []
    obs, step = env.reset(seed=seed)[0], 0
    for _ in range(step_count):
        action = int(rng.integers(action_count or env.action_space.n))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated, step))
        obs, step = (env.reset()[0], 0) if terminated or truncated else (next_obs, step + 1)
    names = ("obs", "action", "reward", "next_obs", "terminated", "step")
    columns = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return fl.Transitions(**columns, observation_space=env.observation_space, action_space=env.action_space)


@cache
def fit_corridor(kind, noise=0.0):
    transitions = log_uniform_actions(HiddenStateEnv(kind, noise), 4000 if noise else 12_000)
    return fl.fit(transitions, classes=fl.Gaussian() if noise else fl.Tabular(), stationary=True)


def get_codes(model):
    return [diagnostic.code for diagnostic in model.diagnostics]


@pytest.mark.parametrize("kind", ["key", "flipped", "delayed", "cue", "coin", "friction"])
def test_a_hidden_state_is_non_markov(kind):
    assert get_codes(fit_corridor(kind)) == ["non_markov"]


def test_a_hidden_state_is_found_through_noisy_observations():
    assert get_codes(fit_corridor("flipped", 0.15)) == ["non_markov"]


@pytest.mark.parametrize("noise", [0.0, 0.25])
def test_a_sound_model_has_no_diagnostics(noise):
    assert fit_corridor("markov", noise).diagnostics == ()


def test_persistent_noise_that_affects_nothing_raises_no_diagnostic():
    class PersistentDistractor(gym.ObservationWrapper):
        observation_space = gym.spaces.Box(-np.inf, np.inf, (7,))
        velocity = position = 0.0

        def observation(self, obs):
            self.velocity = 0.9 * self.velocity + 0.1 * self.np_random.standard_normal()
            self.position = 0.8 * self.position + 0.2 * self.velocity  # second order, so itself not Markov
            return np.append(obs, self.position).astype(np.float32)

    transitions = log_uniform_actions(PersistentDistractor(HiddenStateEnv("markov", 0.1)), 8000)
    assert fl.fit(transitions, classes=fl.Gaussian(), stationary=True).diagnostics == ()


@pytest.mark.parametrize(
    ("make_env", "expected"),
    [(make_cart_pole_without_velocities, ["non_markov"]), (partial(gym.make, "CartPole-v1"), [])],
)
def test_cart_pole_is_markov_only_with_its_velocities(make_env, expected):
    assert (
        get_codes(fl.fit(log_uniform_actions(make_env(), 6000), classes=fl.Interpolated(), stationary=True)) == expected
    )


def test_too_low_a_rank_is_a_misfit_and_not_non_markov():
    transitions = log_uniform_actions(HiddenStateEnv("markov"), 4000)
    assert get_codes(fl.fit(transitions, classes=fl.Factored(), rank=2, stationary=True)) == ["model_misfit"]


def test_a_stationary_model_of_dynamics_that_change_with_the_step_is_a_misfit():
    transitions = log_uniform_actions(fl.envs.random_block(states=4, rank=4, horizon=4), 6000)
    assert get_codes(fl.fit(transitions, classes=fl.Tabular(), stationary=True)) == ["model_misfit"]
    assert get_codes(fl.fit(transitions, classes=fl.Tabular(), stationary=False)) == []


@pytest.mark.parametrize(("horizon", "expected"), [(15, ["low_coverage"]), (3, [])])
def test_a_lock_that_the_budget_does_not_open_has_low_coverage(horizon, expected):
    assert get_codes(fl.explore("flambe_rl/Lock-v0", env_args={"horizon": horizon}, episodes=450)) == expected


def test_many_untried_actions_are_low_coverage():
    (diagnostic,) = fl.explore("Taxi-v4", steps=1500).diagnostics
    assert diagnostic.code == "low_coverage" and "larger budget" in diagnostic.message


def test_a_log_has_low_coverage_if_it_is_short_but_not_if_it_omits_an_action():
    (diagnostic,) = fl.fit(log_uniform_actions(gym.make("FrozenLake-v1"), 100)).diagnostics
    assert diagnostic.code == "low_coverage" and "Log more episodes" in diagnostic.message
    with pytest.warns(UserWarning, match="never take"):
        assert fl.fit(log_uniform_actions(HiddenStateEnv("markov"), 3000, action_count=2)).diagnostics == ()


def test_diagnostics_are_stored_and_an_older_model_computes_them_from_its_transitions(tmp_path):
    model = fit_corridor("cue")
    model.save(tmp_path / "model.safetensors")
    assert fl.load(tmp_path / "model.safetensors").diagnostics == model.diagnostics != ()
    assert replace(model, stored_diagnostics=None).diagnostics == model.diagnostics
    assert replace(model, stored_diagnostics=None, transitions=None).diagnostics == ()


def test_a_window_stays_within_its_episode():
    values, episode = np.arange(1.0, 6)[:, None], np.array([0, 0, 0, 1, 1])
    assert sum_window(values, episode, 0, 2).ravel().tolist() == [3, 5, 3, 9, 5]
    assert sum_window(values, episode, -2, 0).ravel().tolist() == [0, 1, 3, 0, 4]


@pytest.mark.parametrize("fraction", [0.0, 0.1])
def test_the_lower_bound_is_below_the_explained_fraction(fraction):
    """The features are persistent within an episode and the noise has heavy tails."""
    episode = np.arange(4000) // 40
    for seed in range(8):
        rng = np.random.default_rng(seed)
        features = rng.choice([-1, 1], (100, 30))[episode].astype(np.float32)
        residuals = (rng.standard_t(5, (4000, 6)) * np.sqrt(0.6 * (1 - fraction))).astype(np.float32)
        residuals[:, 1] += np.sqrt(fraction) * features[:, 7]
        dependence = measure_dependence(residuals, episode, [features], [rng.integers(3, size=4000)], True)
        assert fraction / 3 <= dependence.lower_bound <= fraction


def test_the_commands_and_the_report_show_the_diagnostics(tmp_path, capsys):
    log_uniform_actions(HiddenStateEnv("delayed"), 900).save(tmp_path / "log.npz")
    run = str(tmp_path / "run")
    for arguments in (["fit", str(tmp_path / "log.npz"), "--out", run], ["report", run, "--episodes", "0"]):
        assert main([*arguments, "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert result["diagnostics"][0]["code"] == "non_markov"
    assert "markov property" in result["trouble"]
    assert "FrameStackObservation" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert main(["plan", run]) == 0
    assert result["diagnostics"][0]["message"] in capsys.readouterr().out


def test_the_interval_of_a_refuted_model_holds_the_achieved_return():
    """In the model, a plan collects the coin at every step."""
    policy = fit_corridor("coin").plan()
    evaluation = fl.evaluate(policy, partial(HiddenStateEnv, "coin"), episodes=20)
    low, high = policy.value_interval
    assert low <= evaluation.mean_return <= high and policy.value > 2 * evaluation.mean_return
    assert [assess_prediction(evaluation, is_refuted).status for is_refuted in (True, False)] == ["bad", "good"]
