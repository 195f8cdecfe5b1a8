import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from helpers import Corridor, StepCountingWrapper, make_counters

import flambe_rl as fl

COLUMNS = ("obs", "action", "reward", "next_obs", "terminated", "step")


def collect_columns(env, episodes, select_action=None):
    """As a user would write it: lists of single values."""
    rows = []
    env.action_space.seed(0)
    for seed in range(episodes):
        obs = env.reset(seed=seed)[0]
        for step in range(getattr(env, "horizon", 100)):
            action = select_action(obs) if select_action else env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminated, step))
            obs = next_obs
            if terminated or truncated:
                break
    columns = dict(zip(COLUMNS, map(list, zip(*rows, strict=True)), strict=True))
    return columns | {"observation_space": env.observation_space, "action_space": env.action_space}


def make_nested_corridor():
    image_space = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    space = spaces.Dict(
        z=spaces.Tuple([spaces.Discrete(5, start=3), spaces.Box(0, 9, (1,), np.float64)]), a=image_space
    )
    images = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
    return Corridor(
        space,
        lambda p: {"a": images[p], "z": (p + 3, np.array([p / 10]))},
        spaces.Discrete(2, start=4),
        lambda a: a - 4,
    )


def assert_equal_transitions(first, second):
    for name in (*COLUMNS, "observation_space", "action_space"):
        assert data_equivalence(getattr(first, name), getattr(second, name), exact=True), name


def test_fits_a_lake_from_shuffled_rows():
    columns = collect_columns(gym.make("FrozenLake-v1"), 4000)
    order = np.random.default_rng(0).permutation(len(columns["step"]))
    model = fl.fit(fl.Transitions(**columns | {name: np.array(columns[name])[order] for name in COLUMNS}), horizon=100)
    assert (model.summary.steps, model.summary.transitions) == (0, len(order))
    assert fl.evaluate(model.plan(), "FrozenLake-v1", episodes=500).mean_return > 0.6


@pytest.mark.parametrize("kind", ["npz", "minari"])
def test_exports_round_trip(kind, tmp_path):
    original = fl.explore(make_nested_corridor, episodes=60).transitions
    (original.save if kind == "npz" else original.save_minari)(tmp_path / "data")
    loaded = fl.Transitions.load(tmp_path / "data")
    assert_equal_transitions(loaded, original)
    assert len(loaded.log.observations) == 5
    assert fl.evaluate(fl.fit(loaded).plan(), make_nested_corridor, episodes=2).mean_return == 1


def test_partial_episodes_keep_steps_in_minari(tmp_path):
    original = fl.explore("flambe_rl/Lock-v0", schedule=fl.Paper(n=5, rounds=1)).transitions
    original.save_minari(tmp_path / "data")
    assert_equal_transitions(fl.Transitions.load(tmp_path / "data"), original)
    with pytest.raises(FileExistsError):
        original.save_minari(tmp_path / "data")


@pytest.mark.filterwarnings("ignore")
def test_minari_collector_output_loads(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("CartPole-v1"))
    expected = fl.Transitions(**collect_columns(env, 5))
    env.create_dataset("pole/random-v0")
    assert_equal_transitions(fl.Transitions.load(tmp_path / "pole/random-v0"), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c,
        lambda c: c | {name: np.array(c[name], float) for name in ("action", "terminated", "step")},
        lambda c: c | {name: np.array(c[name])[:, None] for name in ("action", "reward", "terminated", "step")},
        lambda c: {name: c[name] for name in COLUMNS} | {"info": np.array([{}])},
    ],
    ids=["with pickled spaces", "floats", "column vectors", "extra entries"],
)
@pytest.mark.filterwarnings("ignore:.*pickle")
def test_user_npz_variants_load(change, tmp_path):
    np.savez(tmp_path / "log.npz", **change(collect_columns(Corridor(), 200)))
    policy = fl.fit(fl.Transitions.load(tmp_path / "log.npz")).plan()
    assert fl.evaluate(policy, Corridor, episodes=1).mean_return == 1
    assert policy(99, 0) in (0, 1)


def test_one_step_episodes():
    columns = collect_columns(Corridor(size=2, horizon=1), 20)
    assert fl.fit(fl.Transitions(**columns)).plan()(0, 0) == 1


def test_action_never_taken_is_reported_and_not_exploited():
    env, rng = Corridor(action_space=spaces.Discrete(3, start=-1)), np.random.default_rng(0)
    with pytest.warns(UserWarning, match=r"never take the actions \[-1\]"):
        model = fl.fit(fl.Transitions(**collect_columns(env, 100, lambda obs: rng.integers(2))))
    policy = model.plan(lambda obs, action, next_obs, step: -1.0 - (next_obs != 4) + 5 * (action == -1))
    assert {policy(position, 0) for position in range(4)} == {1}


def test_reward_outside_data_warns():
    model = fl.fit(fl.Transitions(**collect_columns(Corridor(size=30), 30)))
    for reward in (None, lambda obs, action, next_obs, step: next_obs == 25):
        with pytest.warns(UserWarning, match="outside"):
            assert model.plan(reward).value == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("next_obs", lambda c: c[:-1], r"next_obs must have \d+ rows"),
        ("reward", lambda c: [*c[:3], np.nan, *c[4:]], r"row 3 \(step 3\): reward is nan"),
        ("obs", lambda c: [*c[:2], 7, *c[3:]], r"obs, row 2 \(step 2\): observation is 7"),
        ("action", lambda c: [0.5, *c[1:]], "action is 0.5"),
        ("terminated", lambda c: [2, *c[1:]], "terminated is 2"),
        ("step", lambda c: np.array(c) + 1, "count from 0"),
    ],
)
def test_invalid_logs_are_rejected_with_row_index(name, change, message):
    columns = collect_columns(Corridor(), 3)
    with pytest.raises(ValueError, match=message):
        fl.Transitions(**columns | {name: change(columns[name])})


def test_episodes_need_one_more_observation_than_actions():
    episode = {"observations": [0, 1], "actions": [1, 1], "rewards": [0, 0], "terminations": [False, False]}
    log_spaces = spaces.Discrete(5), spaces.Discrete(2)
    with pytest.raises(ValueError, match="episode 0 has 2 actions, so it needs 3 observations, not 2"):
        fl.Transitions.from_episodes([episode], *log_spaces)
    assert fl.Transitions.from_episodes([episode | {"observations": [0, 1, 2]}], *log_spaces).next_obs.tolist() == [
        1,
        2,
    ]


def test_invalid_files_are_named(tmp_path):
    (tmp_path / "text.npz").write_text("obs,action")
    np.savez(tmp_path / "few.npz", obs=[0], action=[0], reward=[0])
    for name, message in [("text.npz", "not an .npz"), ("few.npz", "no array named 'next_obs'"), ("", "no Minari")]:
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            fl.Transitions.load(tmp_path / name)


def test_saved_model_continues_with_larger_budget(tmp_path):
    counters = make_counters()

    def make_env():
        return StepCountingWrapper(gym.make("flambe_rl/Lock-v0", horizon=12), counters)

    first = fl.explore(make_env, episodes=700)
    first.save(tmp_path / "lean")
    first.save(tmp_path / "whole", transitions=True)
    with pytest.raises(ValueError, match="transitions=True"):
        fl.explore(make_env, start=fl.load(tmp_path / "lean"), episodes=2600)
    with pytest.raises(ValueError, match="must exceed"):
        fl.explore(make_env, start=first, episodes=700)
    second = fl.explore(make_env, start=fl.load(tmp_path / "whole"), episodes=2600)
    assert counters["episodes"] == second.summary.episodes == 2600
    assert first.plan().value < 0.2 < 0.95 < fl.evaluate(second.plan(), make_env).mean_return


def test_starts_from_logged_data(tmp_path):
    np.savez(tmp_path / "log.npz", **{k: v for k, v in collect_columns(Corridor(), 200).items() if k in COLUMNS})
    model = fl.explore(Corridor, start=fl.Transitions.load(tmp_path / "log.npz"), steps=1)
    assert (model.summary.steps, model.plan().value) == (1, pytest.approx(1))


@pytest.mark.parametrize("failure", [np.nan, RuntimeError, KeyboardInterrupt])
def test_env_failure_preserves_transitions(failure):
    counters = make_counters()

    def encode_position(position):
        if counters["steps"] == 333 and isinstance(failure, type):
            raise failure
        return np.array([position if counters["steps"] < 333 else np.nan])

    with pytest.raises(failure if isinstance(failure, type) else ValueError) as caught:
        fl.explore(StepCountingWrapper(Corridor(spaces.Box(-np.inf, np.inf, (1,)), encode_position), counters))
    assert len(caught.value.transitions) == 332


def test_sorted_rows_give_the_right_start_distribution():
    obs, zeros = np.arange(20_000) // 10_000, np.zeros(20_000, int)
    columns = {"obs": obs, "action": zeros, "reward": obs, "next_obs": obs, "terminated": zeros, "step": zeros}
    data = fl.Transitions(**columns, observation_space=spaces.Discrete(2), action_space=spaces.Discrete(1))
    assert fl.fit(data).plan().value == pytest.approx(0.5, abs=0.03)
