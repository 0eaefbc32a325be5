import math

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ndqn import NDQN
from tests.helpers import IMAGE, VECTOR, NoiseEnv, ScriptedEnv, small_model, weights

BAD = {
    "n_steps": [0, -1, 2.5, True, 10**6],
    "gamma": [1.5, math.nan, -0.1, "high", None],
    "batch_size": [0, 10**9],
    "tau": [-0.1, 1.1],
    "buffer_size": [0, 100.5, math.inf],
    "learning_rate": [-1e-3, math.nan, "fast", lambda _: -1],
    "learning_starts": [-1],
    "train_freq": [0, (1, "game"), "1", (1, 2, 3)],
    "gradient_steps": [-2],
    "target_update_interval": [0],
    "exploration_fraction": [-1],
    "exploration_final_eps": [2],
    "max_grad_norm": [0, math.nan],
    "double": ["false", 2],
    "loss": ["l1"],
    "huber_delta": [0],
    "precision": ["fp16"],
    "torso": ["huge", {"kind": "compact", "convs": [[8, 3]]}, {"kind": "compact", "size": 1}],
    "downscale": [0, 2],
    "center_frames": [True],
    "head": [
        "c52",
        {"atoms": 5},
        {"kind": "c51", "atoms": 1},
        {"kind": "c51", "v_min": 10},
        {"kind": "qr", "atoms": 5},
    ],
    "prioritized": ["yes", 0.6, {"alpha": 2}, {"alfa": 0.5}],
    "noisy": [{"sigma": 0}],
    "munchausen": [{"tau": 0}, {"clip": 1}],
    "average_weights": [-1, 0.005, True],
    "augment": [True, {"shift": 0}],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in BAD.items() for value in values])
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        small_model(**{name: value})


def test_numbers_as_people_type_them():
    model = small_model(buffer_size=1e5, learning_rate="1e-4", batch_size=np.int64(8), train_freq=[2, "step"]).learn(20)
    assert type(model.buffer_size) is int
    assert model.replay_buffer.buffer_size == 100_000
    assert model.policy.optimizer.param_groups[0]["lr"] == 0.0001
    assert model._n_updates == 5


def test_an_exploration_fraction_of_zero_starts_at_the_final_rate():
    assert small_model(exploration_fraction=0).learn(4).exploration_rate == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("space", "kwargs", "message"),
    [
        (VECTOR, {"env": make_vec_env(NoiseEnv, 4), "buffer_size": 3}, "buffer_size=3 .* 4 envs"),
        (VECTOR, {"env": make_vec_env(NoiseEnv, 2), "train_freq": (1, "episode")}, "one env"),
        (VECTOR, {"env": NoiseEnv(action_space=spaces.Text(3))}, "only supports.*not Text"),
        (VECTOR, {"policy_kwargs": {"dueling": True}}, "not in policy_kwargs"),
        (VECTOR, {"torso": "compact"}, "needs images"),
        (IMAGE, {"downscale": 5}, "must divide"),
        (IMAGE, {"downscale": 4}, "too small"),
        (IMAGE, {"augment": {"shift": 36}}, "below 36"),
        (VECTOR, {"head": "qr", "loss": "mse"}, "qr head has a loss of its own"),
        (VECTOR, {"prioritized": True, "replay_buffer_class": ReplayBuffer}, "keeps no priorities"),
    ],
)
def test_settings_that_do_not_fit_the_env(space, kwargs, message):
    with pytest.raises(ValueError, match=message):
        small_model(space, **kwargs)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("episodes", "what"),
    [
        ([[0, (0, math.nan, False, False)]], "reward"),
        ([[0, (0, math.inf, False, False)]], "reward"),
        ([[0, (math.nan, 0, False, False)]], "observation"),
        ([[0, (math.nan, 0, True, False)]], "observation"),
        ([[math.nan, (0, 0, False, False)]], "observation"),
        ([[0, (0, 0, True, False)], [math.nan, (0, 0, True, False)]], "observation"),
    ],
)
def test_a_nan_from_the_env_never_reaches_the_weights(episodes, what, normalize):
    env = DummyVecEnv([lambda: ScriptedEnv(*episodes)])
    model = NDQN("MlpPolicy", VecNormalize(env) if normalize else env, learning_starts=0, train_freq=1)
    with pytest.raises(ValueError, match=f"Env 0 returned a NaN or infinite {what}"):
        model.learn(4)
    assert weights(model).isfinite().all()
