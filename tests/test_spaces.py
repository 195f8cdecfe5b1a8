import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space
from helpers import Corridor, StepCountingWrapper, make_counters

import flambe_rl as fl
from flambe_rl.data.spaces import Codec

SPACES = [
    spaces.Discrete(5, start=-2),
    spaces.Discrete(100_000, start=7),
    spaces.MultiDiscrete([[3, 500], [2, 33]], start=[[1, 0], [-1, 5]]),
    spaces.MultiBinary(6),
    spaces.Box(0, 255, (3, 4, 2), np.uint8),
    spaces.Box(-np.inf, np.inf, (), np.float64),
    spaces.Box(0, 1, (4,), bool),
    spaces.Tuple([spaces.Discrete(40), spaces.Dict(b=spaces.Box(-1, 1, (2,)), a=spaces.Box(-9, 9, (1,), np.int64))]),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_observations_round_trip(space):
    codec, batches = Codec.from_spaces(space, spaces.Discrete(2)), batch_space(space, 50)
    batches.seed(0)
    batch = batches.sample()
    assert data_equivalence(codec.decode(codec.encode(batch)), batch, exact=True)
    noise = 100 * np.random.default_rng(0).standard_normal((50, codec.observation.width))
    assert batches.contains(codec.decode(noise, clip=True))


def test_images_are_encoded_as_uint8():
    space = spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), direction=spaces.Discrete(4))
    assert Codec.from_spaces(space, spaces.Discrete(2)).encode_list([space.sample()]).dtype == np.uint8


SHARED_BUFFER = np.zeros(2, np.float32)


def encode_in_place(position):
    SHARED_BUFFER[0] = position
    return SHARED_BUFFER


CORRIDORS = {
    "offset observations": {"observation_space": spaces.Discrete(5, start=10), "encode_position": lambda p: p + 10},
    "offset actions": {"action_space": spaces.Discrete(2, start=-1), "decode_action": lambda a: a + 1},
    "MultiDiscrete actions": {
        "action_space": spaces.MultiDiscrete([2, 3], start=[0, 4]),
        "decode_action": lambda a: a[0] * (a[1] == 6),
    },
    "keys in another order": {
        "observation_space": spaces.Dict({"a": spaces.Discrete(5), "b": spaces.Discrete(2)}),
        "encode_position": lambda p: {"b": p % 2, "a": p},
    },
    "tuples": {
        "observation_space": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
        "encode_position": lambda p: (p % 2, p // 2),
    },
    "one array, changed in place": {
        "observation_space": spaces.Box(-np.inf, np.inf, (2,)),
        "encode_position": encode_in_place,
    },
    "timestamps": {
        "observation_space": spaces.Box(0, np.inf, (1,), np.float64),
        "encode_position": lambda p: np.array([1.8e9 + p / 10]),
    },
    "bools": {"observation_space": spaces.Box(0, 1, (5,), bool), "encode_position": lambda p: np.arange(5) == p},
}


@pytest.mark.parametrize("name", CORRIDORS)
def test_learns_acts_and_reloads_in_any_space(name, tmp_path):
    def make_env():
        return Corridor(**CORRIDORS[name])

    fl.explore(make_env, episodes=200).save(tmp_path / "model")
    policy, env = fl.load(tmp_path / "model").plan(), make_env()
    obs = env.reset()[0]
    for step in range(4):
        obs, reward, *_ = env.step(policy(obs, step))
    assert reward == 1
    assert policy.value == pytest.approx(1)
    assert env.action_space.contains(policy(env.observation_space.sample(), 0))


def test_text_keys_are_dropped_with_warning():
    space = spaces.Dict(mission=spaces.Text(9), position=spaces.Discrete(5))
    env = Corridor(space, lambda p: {"mission": "go", "position": p})
    with pytest.warns(UserWarning, match="mission"):
        policy = fl.explore(env, episodes=100).plan()
    assert policy({"mission": "go", "position": 3}, 7) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_space": spaces.Box(-1, 1)}, r"Box.*DiscretizeAction"),
        ({"action_space": spaces.MultiDiscrete([100] * 12)}, "1,000,000,000,000,000,000,000,000 actions"),
        ({"observation_space": spaces.Text(5)}, "fixed shape"),
        ({"observation_space": spaces.Box(0, 1, (400, 400))}, "160,000 numbers"),
        ({"horizon": None}, "give a horizon"),
        ({"horizon": 10**6}, "horizon must be .* 10,000"),
    ],
)
def test_unsupported_envs_are_rejected_before_the_first_step(settings, message):
    counters = make_counters()
    with pytest.raises(ValueError, match=message):
        fl.explore(StepCountingWrapper(Corridor(**settings), counters))
    assert counters == make_counters()
    assert hasattr(gym.wrappers, "DiscretizeAction")


def test_errors_name_step_and_index():
    space = spaces.Dict(speed=spaces.Box(-np.inf, np.inf, (2,)))
    with pytest.raises(ValueError, match=r"at step \d: observation\['speed'\]\[1\] is nan"):
        fl.explore(Corridor(space, lambda p: {"speed": np.array([p, np.nan if p == 2 else 0])}))
    with pytest.raises(ValueError, match=r"at step \d: observation is 3, but must be an integer from 0 to 2"):
        fl.explore(Corridor(spaces.Discrete(3)))
    with pytest.raises(ValueError, match=r"at step \d: the reward is inf"):
        fl.explore(gym.wrappers.TransformReward(Corridor(), lambda r: np.inf if r else 0))
