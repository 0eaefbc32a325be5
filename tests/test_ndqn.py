import inspect
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer, dqn
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_ndqn import NDQN, MlpPolicy
from tests.helpers import IMAGE, MIXED, QUICK, VECTOR, NoiseEnv, ScriptedEnv, small_model, weights

SPACES = [VECTOR, IMAGE, MIXED, spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]


def test_it_takes_dqns_arguments_in_order_with_their_defaults():
    ours, theirs = ([(p.name, p.default) for p in inspect.signature(cls).parameters.values()] for cls in (NDQN, DQN))
    assert [pair for pair, other in zip(ours, theirs, strict=False) if pair != other] == [("n_steps", 3)]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_train_predict_save_and_load(space, tmp_path):
    model = small_model(space, env=make_vec_env(partial(NoiseEnv, space), 2))
    before = weights(model)
    assert not th.equal(weights(model.learn(40)), before)
    one, batch = space.sample(), model.env.reset()
    assert (model.q_values(one).shape, model.q_values(one).dtype, model.predict(one)[0].shape) == ((3,), np.float32, ())
    assert model.predict(batch, deterministic=True)[0].tolist() == model.q_values(batch).argmax(axis=1).tolist()

    model.save(tmp_path / "model")
    loaded = NDQN.load(tmp_path / "model", env=NoiseEnv(space))
    assert np.array_equal(loaded.q_values(batch), model.q_values(batch))
    assert loaded.learn(20, reset_num_timesteps=False).num_timesteps == 60


@pytest.mark.parametrize("parallel", [False, True])
def test_it_learns_the_values_of_a_chain(parallel):
    env = ScriptedEnv([0, (1, 1, False, False), (2, 2, False, False), (3, 4, True, False)])
    settings = {"gamma": 0.5, "n_steps": 2, "train_freq": 1, "exploration_final_eps": 1, "batch_size": 32}
    model = NDQN("MlpPolicy", env, lambda left: 0.01 * left, parallel=parallel, **QUICK | settings).learn(500)
    np.testing.assert_allclose(model.q_values(np.float32([[0], [1], [2]])), [[3, 3], [4, 4], [4, 4]], atol=0.05)


@pytest.mark.parametrize(
    ("train_freq", "gradient_steps", "n_envs"), [(4, 1, 1), (4, 1, 3), (2, -1, 3), ((1, "episode"), 2, 1)]
)
def test_steps_updates_and_epsilon_are_counted_as_in_dqn(train_freq, gradient_steps, n_envs):
    def counters(algorithm):
        settings = {"train_freq": train_freq, "gradient_steps": gradient_steps, "exploration_fraction": 2}
        model = small_model(algorithm=algorithm, env=make_vec_env(NoiseEnv, n_envs), **settings).learn(50)
        synced = th.equal(*(net.parameters().__next__() for net in (model.q_net, model.q_net_target)))
        return model.num_timesteps, model._n_updates, model._episode_num, model.exploration_rate, model._n_calls, synced

    assert counters(NDQN) == counters(DQN)


def test_a_seed_fixes_the_run_whatever_the_vec_env_and_the_evaluations():
    plain = small_model(env=make_vec_env("CartPole-v1", 2)).learn(100)
    env = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    evaluation = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=10, n_eval_episodes=1, deterministic=False)
    with pytest.warns(UserWarning, match="not of the same type"):
        assert th.equal(weights(small_model(env=env).learn(100, evaluation)), weights(plain))
    env.close()
    assert not th.equal(weights(small_model(env=make_vec_env("CartPole-v1", 2), seed=1).learn(100)), weights(plain))


def test_vec_normalize_stores_raw_values_and_normalises_each_step_of_a_return():
    env = VecNormalize(make_vec_env(partial(ScriptedEnv, [10, (20, 2, False, False), (30, 4, False, True)])))
    buffer = NDQN("MlpPolicy", env, gamma=0.5).learn(40).replay_buffer
    assert buffer.observations[:2].ravel().tolist() == [10, 20]
    assert buffer.next_observations[-1].item() == pytest.approx(30)
    env.obs_rms.mean[:], env.obs_rms.var[:], env.ret_rms.var, env.clip_reward = 6, 4, 4, 1.5
    sample = buffer.gather(np.array([0]), np.array([0]), env)
    assert (sample.observations.item(), sample.rewards.item()) == pytest.approx((2, 1 + 0.5 * 1.5))


@pytest.mark.parametrize(("space", "norm_obs"), [(VECTOR, True), (IMAGE, False)])
def test_a_frame_stack_outside_vec_normalize_is_stored_as_seen(space, norm_obs):
    env = VecFrameStack(VecNormalize(make_vec_env(partial(NoiseEnv, space)), norm_obs=norm_obs), 2)
    model = small_model(space, env=env).learn(20)
    sample = model.replay_buffer.gather(np.array([19]), np.array([0]), model.get_vec_normalize_env())
    assert np.array_equal(sample.next_observations, model._last_obs)


def test_tensorboard_gets_the_statistics_and_the_phases(tmp_path):
    small_model(tensorboard_log=str(tmp_path)).learn(60, log_interval=1, progress_bar=True)
    events = EventAccumulator(str(tmp_path / "NDQN_1")).Reload()
    for tag in ("train/loss", "train/td_error", "train/mean_max_q", "rollout/exploration_rate"):
        assert events.Scalars(tag)[-1].step == 56
    assert all(events.Scalars(f"time/{phase}_seconds")[-1].value > 0 for phase in ("env", "act", "sample", "update"))


def test_a_buffer_without_n_step_returns_warns_once():
    with pytest.warns(UserWarning, match="HerReplayBuffer cannot build n-step") as caught:
        env = BitFlippingEnv(3, max_steps=3)
        model = NDQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **QUICK).learn(40)
    assert (len(caught), model._n_updates) == (1, 8)


@pytest.mark.filterwarnings("error")
def test_sb3s_buffers_are_used_as_given(tmp_path):
    assert small_model(replay_buffer_class=NStepReplayBuffer, n_steps=5).learn(20).replay_buffer.n_steps == 5
    small_model(replay_buffer_class=ReplayBuffer, n_steps=1).learn(20).save_replay_buffer(tmp_path / "replay")
    model = small_model(replay_buffer_class=ReplayBuffer, n_steps=1)
    model.load_replay_buffer(tmp_path / "replay")
    assert (type(model.replay_buffer), model.replay_buffer.size()) == (ReplayBuffer, 20)


def test_sb3s_policy_classes_work():
    class Own(dqn.MlpPolicy):
        pass

    assert hasattr(NDQN(dqn.MlpPolicy, NoiseEnv()).q_net.q_net, "advantage")
    with pytest.warns(UserWarning, match="dueling will have no effect"):
        assert NDQN(Own, NoiseEnv(), **QUICK).learn(20)._n_updates == 3
    with pytest.raises(ValueError, match="downscale will have no effect"):
        NDQN(Own, NoiseEnv(IMAGE), downscale=2)


def test_a_policy_that_chooses_its_own_actions_acts_in_training():
    class Stubborn(MlpPolicy):
        def _predict(self, obs, deterministic=True):
            return th.tensor([2])

    env = NoiseEnv()
    NDQN(Stubborn, env, exploration_initial_eps=0, exploration_final_eps=0, **QUICK).learn(20)
    assert env.actions[10:] == [2] * 10


def test_a_subclass_that_overrides_predict_acts_with_it():
    class Stubborn(NDQN):
        def predict(self, observation, *args, **kwargs):
            return np.array([2]), None

    env = NoiseEnv()
    small_model(algorithm=Stubborn, env=env).learn(20)
    assert env.actions[10:] == [2] * 10


def test_a_subclass_may_override_train_and_turn_options_into_properties():
    class Own(NDQN):
        gamma = property(lambda self: 0.5, lambda self, value: None)

        def train(self, *args, **kwargs):
            self._update_learning_rate(self.policy.optimizer)
            self.rate = self.policy.optimizer.param_groups[0]["lr"]
            super().train(*args, **kwargs)

    model = small_model(algorithm=Own, learning_rate={0: 1e-3, 20: 1e-5}).learn(20)
    assert (model.rate, model.replay_buffer.gamma) == (1e-5, 0.5)


def test_a_subclass_that_redefines_a_counter_is_refused():
    class Own(NDQN):
        exploration_rate = property(lambda self: 0.5, lambda self, value: None)

    with pytest.raises(TypeError, match="Own redefines exploration_rate"):
        small_model(algorithm=Own)


def test_an_override_of_sample_keeps_its_priorities_or_is_refused():
    model = small_model(prioritized=True, learning_starts=99).learn(20)
    buffer, stock = model.replay_buffer, model.replay_buffer.sample
    buffer.sample = lambda count, env: type(half := stock(4))(*map(th.cat, zip(half, stock(4), strict=True)))
    model.train(1, 8)
    assert 4 < (buffer.sampler.state_dict()["weights"] != 1).sum() <= 8
    buffer.sample = lambda count, env: type(whole := stock(9))(*(field[:8] for field in whole))
    with pytest.raises(ValueError, match="gathered 9 transitions and returned 8"):
        model.train(1, 8)


@pytest.mark.parametrize("options", [{}, {"head": "qr"}], ids=["kernels", "torch"])
def test_a_tau_of_zero_freezes_the_target_with_a_warning(options):
    with pytest.warns(UserWarning, match="tau=0 freezes the target"):
        model = small_model(tau=0, **options)
    before = [parameter.clone() for parameter in model.q_net.parameters()]
    model.learn(36)
    assert all(map(th.equal, model.q_net_target.parameters(), before))
    assert not all(map(th.equal, model.q_net.parameters(), before))


@pytest.mark.parametrize(("has_replay", "updates"), [(False, 40 - 3), (True, 40)])
def test_a_loaded_model_refills_an_empty_replay_before_it_takes_updates(has_replay, updates, tmp_path):
    model = small_model(train_freq=1).learn(12)
    model.save(tmp_path / "model")
    loaded = NDQN.load(tmp_path / "model", model.get_env())
    if has_replay:
        model.save_replay_buffer(tmp_path / "replay")
        loaded.load_replay_buffer(tmp_path / "replay")
    assert loaded.learn(40, reset_num_timesteps=False)._n_updates == model._n_updates + updates


def test_a_model_that_was_loaded_without_an_env_says_so_at_learn(tmp_path):
    small_model().save(tmp_path / "model")
    with pytest.raises(RuntimeError, match="set_env"):
        NDQN.load(tmp_path / "model").learn(8)
