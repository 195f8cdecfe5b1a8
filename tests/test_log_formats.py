"""Padding in logs, and round trips through .npz files and Minari data sets."""

import json
from dataclasses import replace

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import flambe_rl as fl
from flambe_rl.data import npz_files

COLUMNS = ("obs", "action", "reward", "next_obs", "terminated", "step")
SPACES = {"observation_space": spaces.Discrete(9), "action_space": spaces.Discrete(3)}
LENGTHS, PADDED_LENGTH = (2, 6, 1, 4, 5), 6
parametrize_format = pytest.mark.parametrize("save", [fl.Transitions.save, fl.Transitions.save_minari])


@pytest.fixture(autouse=True)
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return tmp_path / "root"


def build_episodes(end_key="terminations"):
    rng = np.random.default_rng(0)
    return [
        {
            "observations": rng.integers(1, 9, size=length + 1).astype(float),
            "actions": rng.integers(3, size=length).astype(float),
            "rewards": 1 + rng.random(length),
            "terminations": np.zeros(length),
            "truncations": np.zeros(length),
        }
        | {end_key: (np.arange(length) == length - 1).astype(float)}
        for length in LENGTHS
    ]


def pad_episode(episode, **options):
    return {
        key: np.pad(values, (0, PADDED_LENGTH - len(episode["actions"])), **options) for key, values in episode.items()
    }


def flatten_episodes(episodes, axis=0):
    """The columns in episode order, or with `axis=1` in step order."""
    parts = [
        {
            "obs": episode["observations"][:-1],
            "action": episode["actions"],
            "reward": episode["rewards"],
            "next_obs": episode["observations"][1:],
            "terminated": episode["terminations"],
            "truncated": episode["truncations"],
            "step": np.arange(len(episode["actions"])),
        }
        for episode in episodes
    ]
    join = (lambda arrays: np.stack(arrays, 1).ravel()) if axis else np.concatenate
    return {name: join([part[name] for part in parts]) for name in parts[0]}


def get_sorted_rows(transitions):
    return sorted(zip(*(getattr(transitions, name).tolist() for name in COLUMNS), strict=True))


def write_minari_episodes(directory, episodes):
    storage = minari.dataset.minari_storage.MinariStorage.new(directory, **SPACES)
    storage.update_episodes(minari.data_collector.EpisodeBuffer(**episode) for episode in episodes)


@pytest.mark.parametrize("end_key", ["terminations", "truncations"])
@pytest.mark.parametrize("options", [{}, {"mode": "edge"}, {"constant_values": np.nan}], ids=str)
def test_padding_is_removed(end_key, options, tmp_path):
    episodes = build_episodes(end_key)
    expected = get_sorted_rows(fl.Transitions.from_episodes(episodes, **SPACES))
    padded = [pad_episode(episode, **options) for episode in episodes]
    np.savez(tmp_path / "log.npz", **flatten_episodes(padded))
    write_minari_episodes(tmp_path / "minari", padded)
    assert len(expected) == sum(LENGTHS)
    assert get_sorted_rows(fl.Transitions.from_episodes(padded, **SPACES)) == expected
    assert get_sorted_rows(fl.Transitions(**flatten_episodes(padded), **SPACES)) == expected
    assert get_sorted_rows(fl.Transitions(**flatten_episodes(padded, axis=1), **SPACES)) == expected
    assert get_sorted_rows(fl.Transitions.load(tmp_path / "log.npz")) == expected
    assert get_sorted_rows(fl.Transitions.load(tmp_path / "minari")) == expected


def test_padding_with_constant_observations_does_not_bias_value():
    """Only the reward and `terminations` distinguish the padding from the episode."""
    lengths, steps = np.random.default_rng(0).geometric(0.2, size=500), np.arange(8)
    constants = {"observations": np.zeros(9, int), "actions": np.zeros(8, int)}
    episodes = [constants | {"rewards": steps < length, "terminations": steps >= length - 1} for length in lengths]
    transitions = fl.Transitions.from_episodes(episodes, spaces.Discrete(1), spaces.Discrete(1))
    assert fl.fit(transitions, horizon=8).plan().value == pytest.approx(np.minimum(lengths, 8).mean(), rel=0.05)


def test_masked_padding_is_removed():
    padded = [pad_episode(episode, constant_values=-7) for episode in build_episodes()]
    masked = [{key: np.ma.masked_equal(values, -7) for key, values in episode.items()} for episode in padded]
    assert len(fl.Transitions.from_episodes(masked, **SPACES)) == sum(LENGTHS)


def test_unused_rows_of_zero_initialized_buffer_are_removed():
    parts = [pad_episode(flatten_episodes([episode]) | {"actions": episode["actions"]}) for episode in build_episodes()]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in COLUMNS}
    assert len(fl.Transitions(**columns, **SPACES)) == sum(LENGTHS)


def test_concatenated_episodes_are_rejected():
    columns = flatten_episodes(build_episodes())
    episode = {"actions": columns["action"], "rewards": columns["reward"], "terminations": columns["terminated"]}
    with pytest.raises(ValueError, match=r"episode 0: it is terminated after 2 of its 18 rows.*not padding"):
        fl.Transitions.from_episodes([episode | {"observations": np.append(columns["obs"], 1)}], **SPACES)
    with pytest.raises(ValueError, match=r"row 0: it is terminated after 2 .*not padding"):
        fl.Transitions(**columns | {"step": np.arange(18)}, **SPACES)


def test_no_order_of_rows_is_mistaken_for_padding():
    rng = np.random.default_rng(0)
    columns = flatten_episodes([build_episodes()[index] for index in (0, 2, 2, 0)])
    for _ in range(200):
        order = rng.permutation(6)
        assert len(fl.Transitions(**{name: column[order] for name, column in columns.items()}, **SPACES)) == 6


def test_error_names_row_in_padded_log():
    columns = flatten_episodes([pad_episode(episode) for episode in build_episodes()])
    columns["action"][8] = 7
    with pytest.raises(ValueError, match=r"row 8 \(step 2\): action is 7"):
        fl.Transitions(**columns, **SPACES)


@parametrize_format
def test_steps_beyond_horizon_limit_round_trip(save, tmp_path):
    zeros = np.zeros(70_000, int)
    episode = {"observations": np.arange(70_001) % 9, "actions": zeros, "rewards": zeros, "terminations": zeros}
    save(fl.Transitions.from_episodes([episode], **SPACES), tmp_path / "log")
    np.testing.assert_array_equal(fl.Transitions.load(tmp_path / "log").step, np.arange(70_000))


@parametrize_format
@pytest.mark.parametrize("first_step", [0, 1])
def test_export_preserves_start_distribution(save, first_step, tmp_path):
    """The rows are those of a thinned store: they say nothing about `starts`, and may lack step 0."""
    log = fl.Transitions.from_episodes(build_episodes(), **SPACES).log
    log = replace(log, step=log.step + first_step, starts=np.array([3] * 9 + [1]))
    save(fl.Transitions.from_log(log), tmp_path / "log")
    loaded = fl.Transitions.load(tmp_path / "log").log
    np.testing.assert_array_equal(loaded.observations[loaded.starts], log.observations[log.starts])


def test_filtered_export_takes_starts_from_its_rows(tmp_path):
    fl.Transitions.from_episodes(build_episodes(), **SPACES).save(tmp_path / "log.npz")
    with np.load(tmp_path / "log.npz") as file:
        np.savez(tmp_path / "part.npz", **{name: file[name][:2] if name in COLUMNS else file[name] for name in file})
    assert len(fl.Transitions.load(tmp_path / "part.npz").log.starts) == 1


@parametrize_format
@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (spaces.Discrete(40, start=-3, dtype=np.int32), spaces.Discrete(127, start=1, dtype=np.int8)),
        (spaces.MultiBinary([2, 3]), spaces.MultiBinary(3)),
        (spaces.MultiDiscrete([200, 3], np.uint8), spaces.MultiDiscrete([2, 3], np.uint64, start=[1, 4])),
        (spaces.Tuple([spaces.Box(0, 1, (2,), bool), spaces.Box(0, 1, ())]), spaces.MultiDiscrete([3])),
        (spaces.Dict({1: spaces.Discrete(2), 0: spaces.Dict({7: spaces.Discrete(4)})}), spaces.Discrete(2)),
        (
            spaces.Dict(
                [(key, spaces.Box(0, 1)) for key in ("a/b", "", ".", 1, "1", "_key_0")]
                + [("a", spaces.Dict(b=spaces.Discrete(3)))]
            ),
            spaces.Discrete(2),
        ),
    ],
)
def test_spaces_round_trip(save, observation_space, action_space, tmp_path):
    observation_space.seed(0)
    action_space.seed(0)
    episode = {
        "observations": [observation_space.sample() for _ in range(9)],
        "actions": [action_space.sample() for _ in range(8)],
        "rewards": np.arange(8),
        "terminations": np.arange(8) == 7,
    }
    original = fl.Transitions.from_episodes([episode], observation_space, action_space)
    np.testing.assert_array_equal(original.action, episode["actions"])
    save(original, tmp_path / "log")
    for given in ((), (observation_space, action_space)):
        loaded = fl.Transitions.load(tmp_path / "log", *given)
        assert (loaded.observation_space, loaded.action_space) == (observation_space, action_space)
        assert all(data_equivalence(getattr(loaded, name), getattr(original, name), exact=True) for name in COLUMNS)


@parametrize_format
def test_export_of_other_spaces_is_rejected(save, tmp_path):
    save(fl.Transitions.from_episodes(build_episodes(), **SPACES), tmp_path / "log")
    with pytest.raises(ValueError, match=r"Discrete\(500\).*Discrete\(9\)"):
        fl.Transitions.load(tmp_path / "log", spaces.Discrete(500))


def test_newer_format_version_is_rejected(tmp_path):
    np.savez(tmp_path / "log.npz", **flatten_episodes(build_episodes()), flambe_rl_version=3)
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        fl.Transitions.load(tmp_path / "log.npz")


def test_failed_minari_export_leaves_nothing(tmp_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError("no space left on device")

    monkeypatch.setattr(npz_files, "write_arrays", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        fl.Transitions.from_episodes(build_episodes(), **SPACES).save_minari(tmp_path / "new" / "log")
    assert not list(tmp_path.iterdir())


def test_minari_lists_exports_and_ids_load(minari_root):
    original = fl.Transitions.from_episodes(build_episodes(), **SPACES)
    original.save_minari(minari_root / "chain/explored-v3")
    with pytest.raises(ValueError, match="NAME-vVERSION"):
        original.save_minari(minari_root / "unversioned")
    assert list(minari.list_local_datasets()) == ["chain/explored-v3"]
    assert minari.load_dataset("chain/explored-v3").total_steps == len(original)
    assert get_sorted_rows(fl.Transitions.load("chain/explored-v3")) == get_sorted_rows(original)
    with pytest.raises(FileNotFoundError, match="explored-v4"):
        fl.Transitions.load("chain/explored-v4")


def test_minari_without_spaces_builds_no_env(tmp_path, monkeypatch):
    write_minari_episodes(tmp_path / "log", build_episodes())
    metadata = json.loads((tmp_path / "log/metadata.json").read_text())
    del metadata["observation_space"]
    (tmp_path / "log/metadata.json").write_text(
        json.dumps(metadata | {"env_spec": gym.spec("FrozenLake-v1").to_json()})
    )
    monkeypatch.setattr(gym, "make", lambda *arguments: pytest.fail("an env was built"))
    with pytest.raises(ValueError, match="no observation_space"):
        fl.Transitions.load(tmp_path / "log")
    assert len(fl.Transitions.load(tmp_path / "log", SPACES["observation_space"])) == sum(LENGTHS)
