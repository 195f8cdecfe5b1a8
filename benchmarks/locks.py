"""Variants of the package's lock with other emissions and sizes, for checking that the defaults are not tuned to it."""

import gymnasium as gym
import numpy as np

from flambe_rl.envs.lock import Lock


class LockEmissionWrapper(gym.Wrapper):
    """Observes `emit(state, step, rng)`. With `terminates_on_failure`, the dead state is terminal."""

    def __init__(self, emit, terminates_on_failure=False, **lock_args):
        super().__init__(Lock(clock=False, **lock_args))
        self._emit, self._terminates_on_failure = emit, terminates_on_failure
        example = np.asarray(emit(0, 0, np.random.default_rng(0)))
        bounds = (0, 255) if example.dtype == np.uint8 else (-np.inf, np.inf)
        self.observation_space = gym.spaces.Box(*bounds, example.shape, example.dtype)

    def reset(self, *, seed=None, options=None):
        info = self.env.reset(seed=seed)[1]
        self._step = 0
        return self._emit(info["state"], 0, self.np_random), info

    def step(self, action):
        _, reward, terminated, truncated, info = self.env.step(action)
        self._step += 1
        terminated |= self._terminates_on_failure and info["state"] == self.env.rules.live_states
        return self._emit(info["state"], self._step, self.np_random), reward, terminated, truncated, info


def build_one_hot_emission(state_count, horizon, rng, noise=0.1, distractors=0, distractor_scale=1.0):
    """One-hot state and step with noise, and distractor bits of magnitude `distractor_scale`. Not rotated."""

    def emit(state, step, rng):
        x = noise * rng.standard_normal(state_count + horizon + 1)
        x[[state, state_count + step]] += 1
        return np.concatenate([x, distractor_scale * rng.choice([-1, 1], distractors)]).astype(np.float32)

    return emit


def compose_with_one_hot(build_transform):
    """The one-hot emission, followed by the function of (x, step, rng) that `build_transform` returns."""

    def build_emission(state_count, horizon, rng, **options):
        emit = build_one_hot_emission(state_count, horizon, rng, **options)
        transform = build_transform(len(emit(0, 0, rng)), horizon, rng)
        return lambda state, step, rng: transform(emit(state, step, rng), step, rng)

    return build_emission


def _sample_rotation(width, rng):
    return np.linalg.qr(rng.standard_normal((width, width)))[0].astype(np.float32)


@compose_with_one_hot
def build_rotated_emission(width, horizon, rng):
    matrix = _sample_rotation(width, rng)
    return lambda x, step, rng: x @ matrix


@compose_with_one_hot
def build_step_rotated_emission(width, horizon, rng):
    matrices = [_sample_rotation(width, rng) for _ in range(horizon + 1)]
    return lambda x, step, rng: x @ matrices[step]


@compose_with_one_hot
def build_rescaled_emission(width, horizon, rng):
    """Each coordinate in its own unit, from 1e-4 to 1e4, with offsets up to 1e9."""
    matrix, scale, offset = (
        _sample_rotation(width, rng),
        10 ** rng.uniform(-4, 4, width),
        10 ** rng.uniform(0, 9, width),
    )
    return lambda x, step, rng: (x @ matrix) * scale + offset


@compose_with_one_hot
def build_small_scale_emission(width, horizon, rng):
    matrix = _sample_rotation(width, rng) * np.float32(1e-6)
    return lambda x, step, rng: x @ matrix


@compose_with_one_hot
def build_tanh_emission(width, horizon, rng):
    hidden_weight, output_weight = rng.standard_normal((width, 48)), rng.standard_normal((48, 40)) / 4
    return lambda x, step, rng: np.tanh(np.tanh(x @ hidden_weight) @ output_weight).astype(np.float32)


@compose_with_one_hot
def build_sine_emission(width, horizon, rng):
    matrix, phase = 2 * rng.standard_normal((width, 64)), rng.uniform(0, 7, 64)
    return lambda x, step, rng: np.sin(x @ matrix + phase).astype(np.float32)


@compose_with_one_hot
def build_random_sign_emission(width, horizon, rng):
    """A random sign on the whole observation, so that no linear function of it separates the states."""
    matrix = _sample_rotation(width, rng)
    return lambda x, step, rng: (x @ matrix) * np.float32(rng.choice([-1, 1]))


def build_image_emission(state_count, horizon, rng, image_size=12, channels=(), noise=20, blinker_count=0, jitter=0):
    """A glyph for the state on a noisy background, independent of the step. Blinkers are randomly lit patches."""
    glyphs = 60 + 130 * rng.integers(2, size=(state_count, 5, 5, *channels))
    corners = (
        rng.integers(image_size - 5 - jitter, size=(state_count, 2)) if not jitter else np.ones((state_count, 2), int)
    )

    def emit(state, step, rng):
        image = np.full((image_size, image_size, *channels), 60.0)
        top, left = corners[state] + rng.integers(jitter + 1, size=2)
        image[top : top + 5, left : left + 5] = glyphs[state]
        for blinker_index in np.flatnonzero(rng.random(blinker_count) < 0.5):
            image[-3:, 3 * blinker_index : 3 * blinker_index + 3] = 250
        return np.clip(image + noise * rng.standard_normal(image.shape), 0, 255).astype(np.uint8)

    return emit


def build_bit_emission(state_count, horizon, rng):
    """A code word of 40 bits for each state and step, each bit flipped with probability 0.1."""
    code_words = rng.integers(2, size=(horizon + 1, state_count, 40))
    return lambda state, step, rng: (code_words[step, state] ^ (rng.random(40) < 0.1)).astype(np.uint8)


# name: (emission, its options, the lock's arguments)
LOCK_VARIANTS = {
    "2 actions": (build_rotated_emission, {}, {"actions": 2}),
    "20 actions": (build_rotated_emission, {}, {"actions": 20}),
    "1 live state": (build_rotated_emission, {}, {"live_states": 1}),
    "5 live states, 6 actions": (build_rotated_emission, {}, {"live_states": 5, "actions": 6}),
    "not rotated": (build_one_hot_emission, {}, {}),
    "no noise": (build_one_hot_emission, {"noise": 0}, {}),
    "noise 0.2": (build_rotated_emission, {"noise": 0.2}, {}),
    "rotated anew at each step": (build_step_rotated_emission, {"distractors": 4}, {}),
    "scaled by 1e-6": (build_small_scale_emission, {}, {}),
    "mixed units and offsets": (build_rescaled_emission, {}, {}),
    "24 distractors of size 3": (build_rotated_emission, {"distractors": 24, "distractor_scale": 3}, {}),
    "tanh network": (build_tanh_emission, {}, {}),
    "tanh network, 4 distractors": (build_tanh_emission, {"distractors": 4, "distractor_scale": 0.5}, {}),
    "sine features": (build_sine_emission, {}, {}),
    "random sign": (build_random_sign_emission, {}, {}),
    "noisy bits": (build_bit_emission, {}, {}),
    "dying terminates": (build_rotated_emission, {}, {"terminates_on_failure": True}),
    "12×12 image": (build_image_emission, {}, {}),
    "16×16 RGB, 3 live states": (
        build_image_emission,
        {"image_size": 16, "channels": (3,)},
        {"live_states": 3, "actions": 5},
    ),
    "12×12 image, flickering lamps": (build_image_emission, {"blinker_count": 4}, {}),
    "12×12 image, moving glyph": (build_image_emission, {"jitter": 2}, {}),
}


def make_disguised_lock(name, horizon, seed):
    """A factory for the lock of that name, with a combination and an emission drawn from `seed`."""
    emission, options, lock_args = LOCK_VARIANTS[name]
    emit = emission(lock_args.get("live_states", 2) + 1, horizon, np.random.default_rng([seed, 1]), **options)
    return lambda: LockEmissionWrapper(emit, horizon=horizon, combination_seed=seed, **lock_args)
