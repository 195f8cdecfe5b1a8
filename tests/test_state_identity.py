"""One state in several precisions is one state, and distinct states stay distinct."""

import io
from functools import partial

import minari
import numpy as np
import pytest
from chain_envs import EncodedChain, assert_solves_chain
from gymnasium import spaces
from PIL import Image

import flambe_rl as fl
from flambe_rl.models.lookup import StateLookup, find_representatives

CONVERSIONS = {
    "float32": lambda x: x.astype(np.float32).astype(np.float64),
    "8 decimals of float32": lambda x: x.astype(np.float32).astype(np.float64).round(8),
    "6 decimals": lambda x: x.round(6),
    "4 decimals": lambda x: x.round(4),
    "one ulp": lambda x: np.nextafter(x, np.inf),
}
INDICES = np.arange(6)
DISTINCT_STATES = {
    "grid with gaps": np.array([0.0, 1, 1e6, 1e6 + 1, 1e9, 1e9 + 1])[:, None],
    "timestamps": np.append(1.7e9 + INDICES[:5], 0)[:, None],
    "fractional timestamps": np.c_[INDICES // 3, 1.7e9 + INDICES % 3 / 1000],
    "scaled by 1e-9": INDICES[:, None] * 1e-9,
    "scaled by 1e-9 with a sentinel": np.append(INDICES[:5] * 1e-9, -1)[:, None],
    "fine beside coarse": np.c_[INDICES // 2 * 1e6, INDICES % 2 * 1e-9],
    "fine with an offset": np.c_[INDICES // 2, 1 + INDICES % 2 * 1e-6],
    "below float32 resolution": np.c_[INDICES // 2, 1 + INDICES % 2 * 1e-9],
    "bits": (INDICES[:, None] > np.arange(300)).astype(np.uint8),
}


def compress_frames(frames, quality=75):
    def compress_frame(frame):
        file = io.BytesIO()
        Image.fromarray(frame).save(file, "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    return np.stack([compress_frame(frame) for frame in frames])


def draw_frames(kind, seed):
    rng = np.random.default_rng(seed)
    if kind == "blocks":
        return rng.integers(256, size=(6, 4, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    background = rng.integers(100 if kind == "sprite on texture" else 1, size=(1, 12, 12, 3), dtype=np.uint8)
    frames = background.repeat(6, 0).repeat(4, 1).repeat(4, 2)
    for state, frame in enumerate(frames):
        frame[10:15, 7 * state : 7 * state + 5] = (255, 220, 40)
    return frames


def make_chain(table):
    bounds = (0, 255) if table.dtype == np.uint8 else (-np.inf, np.inf)
    return EncodedChain(spaces.Box(*bounds, table.shape[1:], table.dtype), table.__getitem__)


def build_chain_log(obs_table, next_obs_table, row_count=600):
    rng, env = np.random.default_rng(0), make_chain(obs_table)
    step = rng.integers(8, size=row_count)
    state, action = rng.integers(5, size=row_count) * (step > 0), rng.integers(3, size=row_count)
    next_state = np.where(action == state % 3, state + 1, 0)
    return fl.Transitions(
        obs=obs_table[state],
        action=action,
        reward=next_state == 5,
        next_obs=next_obs_table[next_state],
        terminated=next_state == 5,
        step=step,
        observation_space=env.observation_space,
        action_space=env.action_space,
    )


def assert_same_states(exact, converted):
    exact, converted = (x.reshape(len(x), -1) for x in (exact, converted))
    expected_indices = np.arange(len(exact))
    np.testing.assert_array_equal(StateLookup(exact)(converted), expected_indices)
    np.testing.assert_array_equal(StateLookup(converted)(exact), expected_indices)
    assert StateLookup(converted[1:])(exact[:1]) == -1
    observations, inverse = np.unique(np.concatenate([exact, converted]), axis=0, return_inverse=True)
    first, second = np.split(find_representatives(observations)[inverse], 2)
    np.testing.assert_array_equal(first, second)
    assert len(set(first)) == len(exact)


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_rounded_observations_are_the_same_states(conversion):
    rng = np.random.default_rng(0)
    tables = [rng.normal(size=shape) for shape in [(6, 2), (6, 500), (2000, 4), (300, 40)]]
    tables += [np.arange(1, 71)[:, None] / 70, np.c_[INDICES, np.full(6, 1 / 3)], np.arange(33)[:, None] / 32]
    for table in [*tables, rng.normal(size=(50, 3)) * [1, 1e3, 1e6]]:
        assert_same_states(table, CONVERSIONS[conversion](table))


@pytest.mark.parametrize("scale", [1e-9, 1e12])
def test_float32_cast_is_the_same_state_at_any_scale(scale):
    table = np.arange(1, 30)[:, None] * scale
    assert_same_states(table, CONVERSIONS["float32"](table))


@pytest.mark.parametrize("kind", ["blocks", "sprite on black", "sprite on texture"])
def test_jpeg_frames_are_the_same_states(kind):
    for seed, quality in enumerate([50, 75, 75, 95]):
        frames = draw_frames(kind, seed)
        assert_same_states(frames, compress_frames(frames, quality))


@pytest.mark.parametrize("name", DISTINCT_STATES)
def test_distinct_states_are_not_merged(name):
    table = DISTINCT_STATES[name]
    np.testing.assert_array_equal(find_representatives(table), INDICES)


def test_frames_that_differ_in_a_few_pixels_are_distinct():
    frames = draw_frames("blocks", 0)
    frames[1], frames[3], frames[5] = frames[0], frames[2], frames[4]
    frames[1, 0, 0, 0] ^= 1
    frames[3, :2, :2] ^= 128
    frames[5, :4, :4] = (0, 255, 0)
    for table in (frames.reshape(6, -1), compress_frames(frames)[2:].reshape(4, -1)):
        np.testing.assert_array_equal(find_representatives(table), np.arange(len(table)))
        assert (StateLookup(table[::2])(table[1::2]) == -1).all()


def test_states_within_a_rounding_error_are_distinct_if_their_dynamics_differ():
    table = (INDICES // 2 + INDICES % 2 * 1e-6)[:, None]
    assert_solves_chain(fl.explore(partial(make_chain, table), steps=2000), partial(make_chain, table))


@pytest.mark.parametrize("conversion", [*CONVERSIONS, "JPEG"])
def test_log_in_another_precision_solves_the_exact_env(conversion, tmp_path):
    table = draw_frames("blocks", 0) if conversion == "JPEG" else (INDICES[:, None] + 1) / 70
    converted, make_env = CONVERSIONS.get(conversion, compress_frames)(table), partial(make_chain, table)
    log, mixed_log = build_chain_log(converted, converted), build_chain_log(table, converted)
    fl.fit(log).save(tmp_path / "model.safetensors")
    assert_solves_chain(fl.load(tmp_path / "model.safetensors"), make_env)
    assert_solves_chain(fl.explore(make_env, start=log, steps=10), make_env)
    for stationary in (None, False):
        model = fl.fit(mixed_log, stationary=stationary, classes=fl.Tabular())
        assert model.rank == 6
        np.testing.assert_array_equal(model.transitions.next_obs, mixed_log.next_obs)
    assert_solves_chain(fl.fit(mixed_log), make_env)


def test_csv_log_with_eight_decimals_solves_float32_env():
    table = ((INDICES[:, None] + 1) / 70).astype(np.float32)
    rounded = table.astype(np.float64).round(8).astype(np.float32)
    assert (rounded != table).any()
    assert_solves_chain(fl.fit(build_chain_log(rounded, rounded)), partial(make_chain, table))


@pytest.mark.parametrize(("log_dtype", "env_dtype"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_log_with_other_float_dtype_solves_env(log_dtype, env_dtype):
    table = 0.1 * (INDICES[:, None] + 1)
    log, make_env = build_chain_log(*[table.astype(log_dtype)] * 2), partial(make_chain, table.astype(env_dtype))
    assert_solves_chain(fl.fit(log), make_env)
    assert_solves_chain(fl.explore(make_env, start=log, steps=10), make_env)


def test_jpeg_encoded_minari_log_solves_exact_env(tmp_path):
    frames, rng = draw_frames("blocks", 0), np.random.default_rng(0)
    env = make_chain(frames)
    storage = minari.dataset.minari_storage.MinariStorage.new(
        tmp_path, env.observation_space, env.action_space, jpeg_encoding=True
    )
    for _ in range(40):
        initial_obs, rows, terminated = env.reset()[0], [], False
        while len(rows) < env.horizon and not terminated:
            action = env.state % 3 if rng.random() < 0.7 else rng.integers(3)
            obs, reward, terminated, *_ = env.step(action)
            rows.append((action, obs, reward, terminated, len(rows) == env.horizon - 1))
        columns = map(np.array, zip(*rows, strict=True))
        episode = dict(zip(("actions", "observations", "rewards", "terminations", "truncations"), columns, strict=True))
        episode["observations"] = np.concatenate([initial_obs[None], episode["observations"]])
        storage.update_episodes([minari.data_collector.EpisodeBuffer(**episode)])
    log = fl.Transitions.load(tmp_path)
    assert (log.obs[0] != frames[0]).any()
    assert_solves_chain(fl.fit(log, horizon=env.horizon), env)


class DriftingChain(EncodedChain):
    """Each observation is off by a random number of ulps."""

    def __init__(self):
        super().__init__(spaces.Box(0, 1, (1,), np.float64), self.encode_state)

    def encode_state(self, state):
        value = np.array([(state + 1) / 7])
        return value + np.spacing(value) * self.np_random.integers(-10, 11)


def test_drifting_observations_give_the_same_model_after_a_resume(tmp_path):
    def interrupt_run(progress):
        if progress.round == 4:
            raise KeyboardInterrupt

    expected_model = fl.explore(DriftingChain, steps=2500)
    assert expected_model.rank == 6
    assert_solves_chain(expected_model, DriftingChain)
    with pytest.raises(KeyboardInterrupt):
        fl.explore(DriftingChain, steps=2500, out=tmp_path / "run", callback=interrupt_run)
    fl.explore(DriftingChain, steps=2500, out=tmp_path / "run", resume=True).save(tmp_path / "resumed")
    expected_model.save(tmp_path / "expected")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "expected").read_bytes()
