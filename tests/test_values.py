"""Validation of observations, actions, rewards and flags against their spaces."""

from decimal import Decimal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from chain_envs import Chain, EncodedChain, assert_solves_chain
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import flambe_rl as fl
from flambe_rl.data.spaces import Codec
from flambe_rl.data.values import convert_batch

DTYPES = [bool, np.uint8, np.int8, np.int32, np.uint64, np.int64, np.float16, np.float32, np.float64]


def build_box(dtype, size=1):
    return spaces.Box(0, 1, (size,), dtype)


def build_codec(observation_space):
    return Codec.from_spaces(observation_space, spaces.Discrete(2))


def build_transitions(obs, observation_space, **columns):
    zeros = np.zeros(len(obs), int)
    defaults = {"action": zeros, "reward": zeros, "terminated": zeros, "step": zeros, "next_obs": obs}
    return fl.Transitions(
        obs=obs, **defaults | columns, observation_space=observation_space, action_space=spaces.Discrete(2)
    )


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (build_box(np.uint8), [300], "300.*uint8"),
        (build_box(np.uint8), np.array([-1]), "-1.*uint8"),
        (build_box(np.int32), [0.9], r"0\.9.*int32"),
        (build_box(np.int64), [2.0**63], "int64"),
        (build_box(bool), [2], "2.*bool"),
        (build_box(np.float32), [1e39], r"1e\+39.*float32"),
        (build_box(np.float32), [1.7e9 + 1], "1700000001.*float32.*float64"),
        (build_box(np.float32), [10**400], "finite"),
        (build_box(np.float64, 2), [2**53 + 1, 0.5], "9007199254740993.*float64"),
        (build_box(np.int64), [2**53 + 1], "9007199254740993.*float64"),
        (build_box(np.uint64), np.array([2**64 - 1], np.uint64), "18446744073709551615"),
        (build_box(np.float32), [None], "None"),
        (build_box(np.float32), ["0.5"], "'0.5'"),
        (build_box(np.float32), [1j], "1j"),
        (build_box(np.float32), np.ma.array([0.5], mask=True), "masked"),
        (build_box(np.float32, 2), np.array([np.nan, True], object), "nan"),
        (build_box(np.float32, 2), [0.5], "shape"),
        (build_box(np.float32, 2), [0.5, [1, 2]], "shape"),
        (spaces.MultiBinary(1), [2], "2.*0 or 1"),
        (spaces.Discrete(3), "1", "'1'"),
        (spaces.Discrete(3), 1.5, r"1\.5"),
        (spaces.Discrete(3, start=-1), np.uint64(2**64 - 1), "18446744073709551615"),
    ],
)
def test_invalid_value_is_rejected_with_row_and_key(space, value, message):
    dict_space = spaces.Dict(level=space, other=build_box(np.float32))
    valid = {"level": np.zeros(space.shape, space.dtype), "other": [0.5]}
    obs = [valid, valid, valid | {"level": value}, valid]
    with pytest.raises(ValueError, match=rf"obs, row 2 .*'level'.*{message}"):
        build_transitions(obs, dict_space)
    with pytest.raises(ValueError, match=rf"'level'.*{message}.*row 2"):
        build_codec(dict_space).encode(obs)


@pytest.mark.parametrize("target", DTYPES)
def test_cast_preserves_each_value_or_raises(target):
    powers = [sign * 2**exponent for exponent in (0, 1, 7, 8, 11, 24, 31, 53, 63, 64) for sign in (1, -1)]
    for value in {power + offset for power in powers for offset in (-1, 0, 1)}:
        with np.errstate(all="ignore"):
            representing = [
                dtype for dtype in DTYPES if np.array(value % 2**64, np.uint64).astype(dtype).item() == value
            ]
            representing += [dtype for dtype in DTYPES[-3:] if np.array(float(value)).astype(dtype).item() == value]
            representing += [dtype for dtype in DTYPES[1:-3] if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max]
        representing = [dtype for dtype in representing if value >= 0 or np.dtype(dtype).kind != "u"]
        for batch in ([value], *(np.array([value], dtype) for dtype in [object, *set(representing)])):
            if target in representing:
                assert convert_batch(batch, (), target, "value").item() == value
            else:
                with pytest.raises(ValueError, match="value is"):
                    convert_batch(batch, (), target, "value")


@pytest.mark.parametrize(
    "obs",
    [
        [[3, 1], [2**53 + 1, 0]],
        [[3.0, True], [2**53 + 1, False]],
        [np.array([3, 1]), np.array([2**53 + 1, 0], np.uint64)],
        np.array([[Decimal(3), np.True_], [2**53 + 1, 0.0]], object),
        np.ma.array([[3, 1], [2**53 + 1, 0]]),
        np.fromiter([np.array([3, 1]), np.array([2**53 + 1, 0])], object),
    ],
)
def test_equivalent_representations_give_the_same_observations(obs):
    assert build_transitions(obs, build_box(np.int64, 2)).obs.tolist() == [[3, 1], [2**53 + 1, 0]]


def test_floats_are_rounded_alike_alone_and_in_a_dict():
    values = np.random.default_rng(0).normal(size=(100, 1)) * np.logspace(-30, 6, 100)[:, None]
    values[:2, 0] = 1e30, 1.234568e9  # the shortest decimal forms of two float32 values
    codec = build_codec(spaces.Dict(level=build_box(np.float32), count=build_box(np.int64)))
    rows = codec.encode({"level": values, "count": np.ones((100, 1))})
    np.testing.assert_array_equal(codec.encode(codec.decode(rows)), rows)
    np.testing.assert_array_equal(rows[:, :1], build_codec(build_box(np.float32)).encode(values))


def test_float64_values_in_float32_entry_of_env_give_optimal_policy():
    space = spaces.Dict(level=build_box(np.float32), count=spaces.Box(0, 9, (1,), np.int64))
    make_env = partial(EncodedChain, space, lambda state: {"level": np.array([(state + 1) / 10]), "count": [1]})
    assert_solves_chain(fl.explore(make_env, steps=1000, classes=fl.Tabular()), make_env)


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        (np.int32, 0.9, r"0\.9"),
        (np.uint8, 300, "300"),
        (np.float32, 1e39, r"1e\+39"),
        (np.float32, None, "None"),
        (np.int64, 2**53 + 1, "9007199254740993"),
    ],
)
def test_lossy_observation_of_env_is_rejected(dtype, value, message):
    space = spaces.Dict(level=build_box(dtype), other=build_box(np.float32))
    env = EncodedChain(space, lambda state: {"level": np.array([value]), "other": np.array([0.5])})
    with pytest.raises(ValueError, match=f"'level'.*{message}"):
        fl.explore(env, steps=20)


def test_fractional_observation_of_env_is_rejected():
    with pytest.raises(ValueError, match=r"0\.2.*uint8"):
        fl.explore(EncodedChain(build_box(np.uint8), lambda state: np.array([state / 5])), steps=1000)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reward", None),
        ("reward", "1"),
        ("action", 2),
        ("terminated", 0.5),
        ("terminated", None),
        ("truncated", 2),
        ("step", -1),
    ],
)
def test_invalid_column_is_rejected_with_row(name, value):
    with pytest.raises(ValueError, match=rf"(?=.*row 2).*{name} is {value!r}"):
        build_transitions([0, 0, 0], spaces.Discrete(1), **{name: [0, 0, value]})


def test_recode_accepts_other_key_order_and_precision():
    source = build_codec(spaces.Dict([("level", build_box(np.float64)), ("index", spaces.Discrete(3))]))
    codec = build_codec(spaces.Dict([("index", spaces.Discrete(3, dtype=np.int32)), ("level", build_box(np.float32))]))
    batch = {"level": [[0.1], [0.7]], "index": [2, 0]}
    np.testing.assert_array_equal(codec.recode(source.encode(batch), source), codec.encode(batch))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (build_codec(spaces.Discrete(16)), build_codec(spaces.Discrete(500))),
        (build_codec(build_box(np.uint8)), build_codec(build_box(np.float32))),
        (build_codec(spaces.Discrete(3)), Codec.from_spaces(spaces.Discrete(3), spaces.Discrete(6))),
    ],
)
def test_recode_rejects_other_spaces(source, target):
    with pytest.raises(ValueError, match=r"expected the \w+ space"):
        target.recode(source.encode([0]), source)


def test_multi_binary_actions_are_enumerated():
    def make_env():
        return gym.wrappers.TransformAction(Chain(), lambda action: action.sum(), spaces.MultiBinary(2))

    model = fl.explore(make_env, steps=1500, classes=fl.Tabular())
    assert_solves_chain(model, make_env)
    assert model.plan()(2, 2).dtype == np.int8
    assert model.transitions.action_space == spaces.MultiBinary(2)


@pytest.mark.parametrize(
    "space", [spaces.Box(-np.inf, np.inf), spaces.Box(0, 1, (2, 2)), spaces.Tuple([spaces.Discrete(2)])]
)
def test_advice_omits_discretize_action_where_it_fails(space):
    with pytest.raises(ValueError, match=r"^(?!.*DiscretizeAction).*TransformAction"):
        Codec.from_spaces(spaces.Discrete(2), space)


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_feature_observation_is_recreated_from_spec():
    def build_int32_chain():
        env = Chain()
        env.action_space = spaces.Discrete(3, dtype=np.int32)
        return env

    spec = gym.envs.registration.EnvSpec("Int32Chain-v0", build_int32_chain)
    model = fl.explore(build_int32_chain, steps=300, classes=fl.Tabular())
    env = fl.FeatureObservation(gym.make(spec), model)
    np.testing.assert_array_equal(gym.make(env.spec).reset(seed=0)[0], env.reset(seed=0)[0])
    check_env(env, skip_render_check=True)
    with pytest.raises(ValueError, match=r"Discrete\(7\)"):
        fl.FeatureObservation(Chain(size=7), model)
