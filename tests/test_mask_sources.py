"""A mask that the env offers is obeyed, or the call is refused. The envs here raise at an illegal action."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper

from sb3_ndqn import NDQN, Agent, envs
from tests.helpers import VECTOR, NoiseEnv, ndqn, small_model
from tests.masked_envs import InfoMaskEnv, KeyMaskEnv, MethodMaskEnv, _MaskedEnv

TINY = {"learning_starts": 20, "n_steps": 1, "backend": "torch", "policy_kwargs": {"net_arch": []}, "seed": 0}
FLAGS = spaces.MultiBinary(9)


class Hidden(_MaskedEnv):
    observation_space = VECTOR


class InInfo(gym.Wrapper):
    def __init__(self, place):
        super().__init__(Hidden())
        self.place = place

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], self.place(self.env.mask)

    def step(self, action):
        return *self.env.step(action)[:4], self.place(self.env.mask)


class InObservation(gym.ObservationWrapper):
    def __init__(self, place):
        super().__init__(Hidden())
        self.place, self.observation_space = place, spaces.Dict(x=VECTOR, **place(FLAGS, spaces.Dict))

    def observation(self, obs):
        return {"x": obs, **self.place(self.env.mask.astype(np.int8))}


class VecMasks(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()

    def action_masks(self):
        return np.array(self.get_attr("mask"))


class VectorMasks(gym.vector.VectorWrapper):
    def action_masks(self):
        return np.array(self.unwrapped.get_attr("mask"))


def plural(mask, container=dict):
    return {"action_masks": mask}


def nested(mask, container=dict):
    return {"player": container(action_mask=mask)}


SOURCES = {
    "plural in info": lambda: InInfo(plural),
    "nested in info": lambda: InInfo(nested),
    "plural in observation": lambda: InObservation(plural),
    "nested in observation": lambda: InObservation(nested),
    "VecEnvWrapper": lambda: VecMasks(make_vec_env(Hidden, 2)),
    "VectorWrapper": lambda: VectorMasks(gym.vector.SyncVectorEnv([Hidden] * 2)),
    "nested in a vector env's info": lambda: gym.vector.VectorWrapper(
        gym.vector.SyncVectorEnv([lambda: InInfo(nested)] * 2)
    ),
}


@pytest.mark.filterwarnings("ignore:The action mask at a time limit", "ignore:Evaluation environment")
@pytest.mark.parametrize("source", SOURCES)
def test_a_mask_is_obeyed_wherever_the_env_offers_it(source):
    model = NDQN("MultiInputPolicy" if "observation" in source else "MlpPolicy", SOURCES[source](), **TINY).learn(40)
    assert evaluate_policy(model, envs.pass_masks(SOURCES[source]()), 4, deterministic=False)[0] >= 1


@pytest.mark.parametrize("source", list(SOURCES)[:4])
def test_the_check_reads_the_masks_that_training_does(source, monkeypatch):
    monkeypatch.setitem(gym.registry, "Placed-v0", gym.envs.registration.EnvSpec("Placed-v0", SOURCES[source]))
    assert f"read from the env's {source.split()[-1]}." in ndqn("check", "Placed-v0", "--steps", 30)


@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_a_model_that_had_masks_plays_only_with_them(tmp_path):
    NDQN("MlpPolicy", "MethodMask-v0", **TINY).save(tmp_path / "model")
    obs, loaded = VECTOR.sample(), NDQN.load(tmp_path / "model")
    for play in (
        lambda: loaded.predict(obs),
        lambda: NDQN.load(tmp_path / "model", Hidden()).predict(obs),
        lambda: Agent(loaded).act(obs),
        lambda: evaluate_policy(loaded, MethodMaskEnv()),
    ):
        with pytest.raises(ValueError, match=r"got none.*all true.*pass_masks"):
            play()
    assert evaluate_policy(loaded, envs.pass_masks(MethodMaskEnv()), 3)[0] >= 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: VecMasks(DummyVecEnv([MethodMaskEnv])),  # the wrapper's mask cannot be asked for before the reset
        lambda: SubprocVecEnv([InfoMaskEnv], "fork"),  # the reset writes into the last step's mask
    ],
    ids=["wrapper", "worker"],
)
def test_no_value_is_backed_up_where_the_mask_at_a_time_limit_is_unknown(make):
    model = NDQN("MlpPolicy", make(), **TINY | {"learning_starts": 99})
    with pytest.warns(UserWarning, match="no value is backed up"):
        model.learn(40)
    buffer = model.replay_buffer
    assert buffer.dones.any() and not buffer.timeouts.any()
    model.env.close()


def test_a_blank_last_mask_is_no_error_in_a_step_that_only_resets():
    class BlankAtTheEnd(KeyMaskEnv):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            obs["action_mask"] *= not (terminated or truncated)
            return obs, reward, terminated, truncated, info

    env = gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([BlankAtTheEnd]))
    assert NDQN("MultiInputPolicy", env, **TINY).learn(16).replay_buffer.dones.any()


RAGGED = [[False, True, False], [True, False]]


class TwoParts(NoiseEnv):
    def __init__(self):
        super().__init__(action_space=spaces.MultiDiscrete([3, 2]))

    def action_masks(self):
        return RAGGED

    def step(self, action):
        assert action.tolist() == [1, 0]
        return super().step(0)


def test_a_list_with_a_mask_for_each_part_is_taken_everywhere():
    model, obs = NDQN("MlpPolicy", make_vec_env(TwoParts, 2), **TINY).learn(8), VECTOR.sample()
    own_loop = NDQN.from_spaces(VECTOR, model.action_space, policy="MlpPolicy", **TINY)
    assert model.predict(obs, action_masks=RAGGED)[0].tolist() == [1, 0]
    assert model.predict(np.stack([obs] * 2), action_masks=[RAGGED] * 2)[0].tolist() == [[1, 0]] * 2
    assert Agent(model, epsilon=1, env=TwoParts()).act(obs).tolist() == [1, 0]
    assert own_loop.act(obs, RAGGED).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("rows", "masks", "error"),
    [
        (1, [0, 1, 2], "must be a flag"),
        (1, [0, -np.inf, 0], "must be a flag"),
        (2, np.ones((3, 2)), "2 observations, but 3 action masks"),
        (2, [[1, 1], [1, 1, 1, 1]], "differ in length"),
    ],
)
def test_what_could_pass_for_masks_is_refused(rows, masks, error):
    with pytest.raises(ValueError, match=error):
        NDQN("MlpPolicy", NoiseEnv(), **TINY).predict(np.zeros((rows, 3)), action_masks=masks)


@pytest.mark.parametrize(
    "members",
    [
        [{"action_masks": property(lambda env: [1, 0, 0])}],
        [{"action_mask": lambda env: [1, 0, 0]}],
        [{}, {"action_masks": lambda env: [1, 0, 0]}],
    ],
    ids=["property", "singular", "one of two"],
)
def test_masks_in_a_form_that_is_not_read_are_refused(members):
    env = DummyVecEnv([type("Offering", (NoiseEnv,), attributes) for attributes in members])
    with pytest.raises(ValueError, match=r"only a method action_masks\(\) that every env has"):
        small_model(env=env).learn(4)


def test_an_env_that_passes_its_masks_still_does_after_training():
    model = small_model(env=(env := envs.pass_masks(MethodMaskEnv()))).learn(4)
    rewards, lengths = evaluate_policy(model, env, 3, return_episode_rewards=True, warn=False)
    assert rewards == lengths
