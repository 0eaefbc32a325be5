import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_ndqn import NDQN
from sb3_ndqn.envs import ReportFinalMask
from tests.helpers import QUICK, NoiseEnv, ScriptedEnv, enjoy, small_model
from tests.masked_envs import KeyMaskEnv, MethodMaskEnv


class FixedMasks(ScriptedEnv):
    """One step, from a state where all is legal to one with the given mask."""

    action_space = spaces.Discrete(3)

    def __init__(self, mask, terminated=False, truncated=False):
        super().__init__([0, (1, 0, terminated, truncated)])
        self.mask = mask

    def action_masks(self):
        return [1, 1, 1] if self.steps else self.mask


def with_q(env, values=(9.0, 2.0, 1.0), **options):
    settings = {"dueling": False, "gamma": 1, "learning_starts": 9, "train_freq": 1, "policy_kwargs": {"net_arch": []}}
    model = NDQN("MlpPolicy", env, **settings | options)
    for network in (model.q_net, model.q_net_target):
        network.load_state_dict({"q_net.0.weight": th.zeros(3, 1), "q_net.0.bias": th.tensor(values)})
    return model


def backup(model):
    model.learn(1).replay_buffer.actions[:] = 0
    model.train(1, 1)
    return 9 - model.logger.name_to_value["train/td_error"]


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("options", [{}, {"double": False}, {"munchausen": True}], ids=str)
def test_the_backup_uses_the_best_legal_action(truncated, options):
    assert backup(with_q(FixedMasks([0, 1, 1], truncated=truncated), **options)) == pytest.approx(2)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_ended_episode_may_have_no_legal_action(ending):
    assert backup(with_q(FixedMasks([0, 0, 0], **{ending: True}))) == 0


def test_no_legal_action_in_a_running_episode_is_an_error():
    with pytest.raises(ValueError, match="allows no action"):
        with_q(FixedMasks([0, 0, 0])).learn(2)
    with pytest.raises(ValueError, match="env 1 allows no action"):
        with_q(FixedMasks([1, 1, 1])).predict([[0], [0]], action_masks=[[1, 0, 0], [0, 0, 0]])


def test_a_worker_reports_its_final_mask_only_if_wrapped():
    def model(wrap):
        return with_q(SubprocVecEnv([lambda: wrap(FixedMasks([0, 1, 1], truncated=True))], "fork"))

    assert backup(model(ReportFinalMask)) == 2
    with pytest.warns(UserWarning, match="ReportFinalMask"):
        assert backup(model(lambda env: env)) == 0


def test_predict_obeys_masks_greedily_and_at_random():
    model = with_q(FixedMasks([1, 1, 1]))
    assert model.predict([0], deterministic=True, action_masks=[0, 1, 1])[0] == 1
    model.exploration_rate = 1
    actions, _ = model.predict(np.zeros((2000, 1)), action_masks=np.tile([True, False, True], (2000, 1)))
    assert np.bincount(actions) == pytest.approx([1000, 0, 1000], rel=0.15)
    with pytest.raises(ValueError, match="needs 3 flags"):
        model.predict([0], action_masks=[1, 1])
    with pytest.raises(ValueError, match="trained with action masks, and got none"):
        model.predict([0])
    assert model.predict([0], deterministic=True, action_masks=[True] * 3)[0] == 0


OPTIONS = [
    {},
    {"exploration_repeat": 9, "n_steps": 1},
    {"ensemble": 3, "head": "qr"},
    {"exploration": "lll", "noisy": True},
    {"munchausen": True, "prioritized": True, "parallel": True},
]


@pytest.mark.parametrize("env_class", [MethodMaskEnv, KeyMaskEnv])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_training_and_evaluation_take_no_illegal_action(env_class, options):
    env, eval_env = (make_vec_env(env_class, 2) for _ in range(2))
    evaluation = EvalCallback(eval_env, eval_freq=20, n_eval_episodes=4, deterministic=False, verbose=0)
    model = small_model(env.observation_space, env=env, **options).learn(120, evaluation)  # the envs raise
    assert evaluation.last_mean_reward > 0 and np.isfinite(model.logger.name_to_value["train/loss"])
    assert "reset" not in vars(eval_env)


def test_a_stack_of_masks_is_read_at_its_newest():
    env = VecFrameStack(make_vec_env(KeyMaskEnv), 3)
    assert evaluate_policy(NDQN("MultiInputPolicy", env, **QUICK).learn(60), env, 3)[0] > 0


@pytest.mark.parametrize("vec_env", ["dummy", "subproc"])
def test_a_whole_zoo_run_takes_no_illegal_action(zoo, vec_env, recwarn):
    package = ("--gym-packages", "tests.masked_envs")
    settings = ("-n", 300, "--eval-freq", 100, "--vec-env", vec_env, "-params", "learning_starts:50", "normalize:True")
    logs = zoo(*package, "--eval-episodes", 5, *settings, env="MethodMask-v0")
    assert not [warning for warning in recwarn if "action mask" in str(warning.message)]
    if vec_env == "dummy":
        assert "Mean reward" in enjoy("--algo", "ndqn", "--env", "MethodMask-v0", *package, "-f", logs.parent, "-n", 50)


def test_what_would_lose_the_masks_is_refused():
    with pytest.raises(ValueError, match="norm_obs_keys"):
        NDQN("MultiInputPolicy", VecNormalize(make_vec_env(KeyMaskEnv))).learn(1)
    with pytest.raises(ValueError, match=r"ReplayBuffer cannot apply.*action masks"):
        NDQN("MlpPolicy", MethodMaskEnv(), replay_buffer_class=ReplayBuffer, n_steps=1)


def test_a_masked_env_may_be_set_later(tmp_path):
    small_model(env=NoiseEnv(action_space=MethodMaskEnv.action_space)).learn(20).save(tmp_path / "model")
    model = NDQN.load(tmp_path / "model")
    model.set_env(gym.make("MethodMask-v0"))
    assert model.learn(40).replay_buffer.table["illegal"].any()
