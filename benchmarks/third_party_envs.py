"""Factories for third-party envs that need an adapter or a wrapper."""

import gymnasium as gym
import numpy as np


class DeepSea(gym.Env):
    """bsuite's DeepSea behind Gymnasium's interface."""

    def __init__(self, size, mapping_seed):
        from bsuite.environments import deep_sea

        self._env, self.horizon = deep_sea.DeepSea(size, mapping_seed=mapping_seed), size
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (size, size)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._env.reset().observation, {}

    def step(self, action):
        result = self._env.step(action)
        return result.observation, result.reward, result.last(), False, {}


class FixedLayoutWrapper(gym.Wrapper):
    """Resets MiniGrid with `layout_seed` in every episode, and adds Gaussian noise of `noise_std` to the pixels."""

    def __init__(self, env, layout_seed, noise_std):
        super().__init__(env)
        self._layout_seed, self._noise_std, self._rng = layout_seed, noise_std, np.random.default_rng()

    def _add_noise(self, image):
        noise = self._noise_std * self._rng.standard_normal(image.shape, np.float32)
        return np.clip(np.rint(image + noise), 0, 255).astype(np.uint8)

    def reset(self, *, seed=None, options=None):
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        image, info = self.env.reset(seed=self._layout_seed)
        return self._add_noise(image), info

    def step(self, action):
        image, *rest = self.env.step(action)
        return self._add_noise(image), *rest


def make_minigrid(name):
    from minigrid.wrappers import FullyObsWrapper

    return FullyObsWrapper(gym.make(f"minigrid:MiniGrid-{name}-v0"))


def make_pixel_minigrid(name, layout_seed):
    from minigrid.wrappers import ImgObsWrapper, RGBImgObsWrapper

    return FixedLayoutWrapper(
        ImgObsWrapper(RGBImgObsWrapper(gym.make(f"minigrid:MiniGrid-{name}-v0"), 8)), layout_seed, 10
    )


def make_pendulum():
    return gym.wrappers.DiscretizeAction(gym.make("Pendulum-v1"), 5)
