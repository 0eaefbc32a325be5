"""`InfoMaskEnv` raises at an illegal action, and shows its mask as its observation."""

import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ndqn import NDQN, Agent
from sb3_ndqn.callbacks import SnapshotCallback, StopWhenSolved
from sb3_ndqn.infos import LazyInfos
from sb3_ndqn.spaces.actions import Actions
from sb3_ndqn.spaces.masks import Masks
from tests.helpers import QUICK, enjoy, ndqn, weights
from tests.masked_envs import InfoMaskEnv, MethodMaskEnv

SMALL = QUICK | {"n_steps": 1, "backend": "torch", "policy_kwargs": {"net_arch": [8]}}


class ShownByMethod(InfoMaskEnv):
    def action_masks(self):
        return self.mask


def gymnasiums(env_class, mode, wrap=lambda env: env, count=2):
    return lambda: wrap(gym.vector.SyncVectorEnv([lambda: CopiedInfo(env_class())] * count, autoreset_mode=mode))


class CopiedInfo(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"action_mask": info["action_mask"].copy()}


ENVS = {
    "dummy": lambda: make_vec_env(InfoMaskEnv, 2),
    "subproc": lambda: SubprocVecEnv([lambda: CopiedInfo(InfoMaskEnv())] * 2, "fork"),
    **{mode.value: gymnasiums(InfoMaskEnv, mode) for mode in gym.vector.AutoresetMode},
    "late": gymnasiums(InfoMaskEnv, "NextStep", gym.vector.VectorWrapper),
    "method": gymnasiums(ShownByMethod, "NextStep"),
    "method, late": gymnasiums(ShownByMethod, "NextStep", gym.vector.VectorWrapper),
}


@pytest.mark.parametrize("kind", ENVS)
def test_each_stored_mask_is_that_of_its_state(kind):
    model = NDQN("MlpPolicy", ENVS[kind](), **SMALL | {"learning_starts": 70}).learn(80)
    check_stored_masks(model)


@pytest.mark.parametrize("env_class", [InfoMaskEnv, ShownByMethod])
@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_the_masks_of_many_envs_are_followed_without_a_dict_for_each(env_class, mode, monkeypatch):
    monkeypatch.setattr(LazyInfos, "data", property(lambda _: pytest.fail("All the infos were built.")))
    env = gymnasiums(env_class, mode, gym.vector.VectorWrapper, count=70)()
    model = NDQN(
        "MlpPolicy", env, **SMALL | {"learning_starts": 10**4, "buffer_size": 10**4, "target_update_interval": 70}
    )
    check_stored_masks(model.learn(280).learn(70 * 12))


def check_stored_masks(model):
    cells = np.arange(model.n_envs * model.replay_buffer.size())
    sample = model.training_run.replay.sample_at(cells)
    goes_on = sample.dones[:, 0] == 0
    assert model.replay_buffer.timeouts.any()
    assert th.equal(sample.illegal, sample.observations == 0)
    assert th.equal(sample.next_illegal[goes_on], sample.next_observations[goes_on] == 0)
    model.env.close()


def test_every_way_of_playing_obeys_them(tmp_path):
    callbacks = [
        EvalCallback(make_vec_env(InfoMaskEnv), eval_freq=15, n_eval_episodes=2, verbose=0),
        solved := StopWhenSolved(InfoMaskEnv(), 0, every=30, games=2, confirm_env=InfoMaskEnv(), n_eval_episodes=2),
    ]
    model = NDQN("MlpPolicy", "InfoMask-v0", **SMALL).learn(40, callbacks)
    model.save(path := tmp_path / "model.zip")
    assert solved.solved
    for env in (model.get_env(), NDQN.load(path).make_env(2), NDQN.load(path, InfoMaskEnv()).get_env()):
        assert evaluate_policy(model, env, 3)[0] >= 1
    assert type(model.learn(8)._last_obs) is np.ndarray
    assert "over 3 games" in ndqn("eval", path, "--episodes", 3, "--epsilon", 0.5)
    assert "Game 1" in ndqn("play", path, "--dump", tmp_path / "game.npz")

    agent, (obs, info) = Agent(path), InfoMaskEnv().reset()
    assert info["action_mask"][agent.act(obs, info["action_mask"]) + 2]
    with pytest.raises(ValueError, match=r"action_masks=info\['action_mask'\]"):
        agent.act(obs)


def test_the_games_that_confirm_get_the_masks_of_a_method():
    solved = StopWhenSolved(MethodMaskEnv(), 0, every=8, games=4, confirm_env=MethodMaskEnv(), n_eval_episodes=2)
    NDQN("MlpPolicy", MethodMaskEnv(), **SMALL).learn(9, solved)
    assert solved.solved


def test_a_zoo_run_and_enjoy_obey_them(zoo):
    package = ("--gym-packages", "tests.masked_envs")
    logs = zoo(
        *package,
        "-n",
        48,
        "--eval-freq",
        24,
        "-params",
        "learning_starts:40",
        "n_envs:2",
        "policy:'MlpPolicy'",
        "backend:'torch'",
        env="InfoMask-v0",
    )
    assert "Mean reward" in enjoy("--algo", "ndqn", "--env", "InfoMask-v0", *package, "-f", logs.parent, "-n", 20)


def test_a_resume_in_mid_episode_is_exact(tmp_path):
    def run(folder, stop=None):
        model = NDQN("MlpPolicy", make_vec_env(InfoMaskEnv, 2), **SMALL)
        snapshots = SnapshotCallback(tmp_path / folder, steps=16, resume=True)
        return model.learn(64, [snapshots, ConvertCallback(lambda *_: model.num_timesteps != stop)])

    run("cut", stop=42)
    with warnings.catch_warnings(action="error"):
        assert th.equal(weights(run("cut")), weights(run("whole")))


class Reported(gym.Wrapper):
    """CartPole, with these infos."""

    def __init__(self, at_reset, at_step):
        super().__init__(gym.make("CartPole-v1"))
        self.infos = at_reset, at_step

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], dict(self.infos[0])

    def step(self, action):
        return *self.env.step(action)[:4], dict(self.infos[1])


LEFT = {"action_mask": [1, 0]}


class OwnPredict(NDQN):
    def predict(self, *args, **kwargs):
        return super().predict(*args, **kwargs)


@pytest.mark.parametrize(
    ("infos", "build", "error"),
    [
        (({}, LEFT), NDQN, "some have none"),
        ((LEFT, {}), NDQN, "some have none"),
        (({}, {"state": {"action_masks": [1, 0]}}), NDQN, "some have none"),
        ([{"action_mask": [1, 0, 1]}] * 2, NDQN, "needs 2 flags. Got 3"),
        ([{"action_mask": [0, -1e9]}] * 2, NDQN, "must be a flag for each action"),
        ([{"mine": LEFT, "theirs": LEFT}] * 2, NDQN, "cannot tell which to obey"),
        ((LEFT, LEFT), partial(NDQN, replay_buffer_class=ReplayBuffer), "cannot apply action masks"),
        ((LEFT, LEFT), OwnPredict, "your own predict"),
    ],
)
def test_masks_that_cannot_be_obeyed_are_refused_before_a_step_is_stored(infos, build, error):
    model = build("MlpPolicy", Reported(*infos), **SMALL)
    with pytest.raises(ValueError, match=error):
        model.learn(12)
    assert model.replay_buffer.size() == 0


def test_taxi_takes_no_illegal_action_even_where_predict_gets_no_mask(tmp_path):
    taxi = gym.make("Taxi")
    model = NDQN("MlpPolicy", taxi, **SMALL | {"learning_starts": 200}).learn(220)
    sample = model.replay_buffer.sample(500)
    assert all(taxi.unwrapped.action_mask(int(s))[int(a)] for s, a in zip(*sample[:2], strict=True))
    model.save(tmp_path / "model")
    loaded, states = NDQN.load(tmp_path / "model"), sample.observations[:, 0].long().numpy()
    loaded.exploration_rate = 0.5
    assert all(taxi.unwrapped.action_mask(s)[a] for s, a in zip(states, loaded.predict(states)[0], strict=True))
    with pytest.raises(ValueError, match="trained with action masks"):
        loaded.predict(np.arange(500))


def test_masks_are_not_remembered_if_the_state_does_not_settle_them():
    masks = Masks(Actions(gym.spaces.Discrete(2)), gym.spaces.Discrete(3))
    masks.expect("info")
    masks.remember(np.array([2]), np.array([[True, False]]))
    assert masks.to_obey(np.array([2]), None, 1).tolist() == [[True, False]]
    for mask in ([False, True], [True, False]):
        masks.remember(np.array([2]), np.array([mask]))
    with pytest.raises(ValueError, match="trained with action masks"):
        masks.to_obey(np.array([2]), None, 1)


def test_a_model_that_learnt_masks_from_a_log_obeys_them(tmp_path):
    masks = np.eye(9, dtype=np.float32)
    log = {"observations": masks, "next_observations": masks, "action_masks": masks, "actions": np.arange(9) - 2}
    log |= dict.fromkeys(("rewards", "terminations", "truncations"), np.zeros(9))
    model = NDQN("MlpPolicy", "InfoMask-v0", conservative=0, **SMALL).add_data(log)
    model.save(tmp_path / "model")
    for env in (model.get_env(), NDQN.load(tmp_path / "model").make_env()):
        assert evaluate_policy(model, env, 5)[0] > 0  # an illegal action raises
