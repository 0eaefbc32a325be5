import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.spaces.actions import Actions
from tests.helpers import IMAGE, MIXED, VECTOR, NoiseEnv, small_model

JOINT = [
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiDiscrete([[2, 1], [3, 2]], start=[[-1, 0], [5, 0]]),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 2]),
]


class CheckingEnv(NoiseEnv):
    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(0)


def test_flat_index_5_of_two_by_three():
    model = NDQN("MlpPolicy", CheckingEnv(VECTOR, JOINT[0]), dueling=False, policy_kwargs={"net_arch": []})
    model.q_net.load_state_dict({"q_net.0.weight": th.zeros(6, 3), "q_net.0.bias": th.arange(6.0)})
    assert model.predict(VECTOR.sample(), deterministic=True)[0].tolist() == [1, 2]
    for mask in ([1, 0, 1, 1, 0], [1, 1, 0, 0, 0, 0]):  # per part, and per joint action
        assert model.predict(VECTOR.sample(), deterministic=True, action_masks=mask)[0].tolist() == [0, 1]


@pytest.mark.parametrize("space", JOINT, ids=str)
def test_joint_actions_train_load_and_predict(space, tmp_path):
    actions = Actions(space)
    assert actions.encode(actions.decode(np.arange(actions.count))).tolist() == list(range(actions.count))
    small_model(env=make_vec_env(lambda: CheckingEnv(VECTOR, space), 2)).learn(40).save(tmp_path / "model")
    model = NDQN.load(tmp_path / "model", CheckingEnv(VECTOR, space)).learn(20)
    assert space.contains(model.predict(VECTOR.sample())[0])
    assert model.predict(np.zeros((5, 3)))[0].shape == (5, *space.shape)


PIXELS = np.random.default_rng(0).integers(256, size=IMAGE.shape, dtype=np.uint8)


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (IMAGE, PIXELS / 255, "from 0 to 255: the model scales"),
        (IMAGE, (PIXELS > 99).astype(np.float32), "from 0 to 255"),
        (IMAGE, PIXELS.astype(int) - 128, "from -128"),
        (IMAGE, np.zeros((210, 160, 3), np.uint8), r"Box\(\(3, 36, 36\), uint8\).*Agent"),
        (VECTOR, [0, np.nan, 0], "NaN"),
        (VECTOR, ["a", "b", "c"], "array of numbers"),
        (VECTOR, np.zeros(4), r"please use \(3,\)"),
        (spaces.Discrete(4), 4, "from 0 to 3"),
        (MIXED, {"image": PIXELS}, "keys.*'choice', 'image', 'vector'"),
        (MIXED, {"image": PIXELS / 255, "vector": np.zeros(3), "choice": 1}, "key 'image'"),
    ],
)
def test_a_wrong_observation_is_told_what_was_expected(space, obs, expected):
    model = small_model(space)
    for method in (model.predict, model.q_values):
        with pytest.raises(ValueError, match=expected):
            method(obs)


def test_pixels_as_floats_from_0_to_255_are_fine():
    model = small_model(IMAGE)
    assert np.array_equal(model.q_values(PIXELS.astype(np.float32)), model.q_values(PIXELS))


def test_value_and_advantages_are_the_dueling_streams():
    model, obs = small_model(), np.float32([[0.1, -0.4, 0.9]])
    value, advantages = model.value_and_advantages(obs)
    with th.no_grad():
        own_value, own = (stream(th.from_numpy(obs)).numpy() for stream in model.q_net.q_net.children())
    assert value == pytest.approx(own_value[:, 0], abs=1e-6)
    assert advantages == pytest.approx(own - own.mean(), abs=1e-6)


def test_an_action_is_a_row_of_parts():
    plain = Actions(spaces.Discrete(3, start=-1))
    joint = Actions(spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]))
    assert (plain.numbers()[2].tolist(), joint.numbers()[6].tolist()) == ([1], [0, 1, 0])
    assert (plain.index_of(1), joint.index_of((0, [1, 0]))) == (2, 6)
    assert [joint.index_of(each) for each in ((2, [1, 0]), (0, [1]), (0.5, [1, 0]), 0)] == [None] * 4
