"""Runs that are stopped at random steps, and resumed, must end with the bits of one that never stopped."""

import random
import signal
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_ndqn import NDQN
from sb3_ndqn.callbacks import SelfPlay, SnapshotCallback, TrainingInterrupted
from sb3_ndqn.envs import BothSeatsEnv, SelfPlayEnv, TeamVecEnv
from tests.games import SavedNim, Shifts
from tests.helpers import Forgetful, NoiseEnv, weights
from tests.logs import counting_log
from tests.masked_envs import InfoMaskEnv

pytestmark = pytest.mark.filterwarnings("error:This resume is not exact", "error:No snapshot was written")

STOPS = 3
NAMED = {"learning_starts": 20, "target_update_interval": 16, "learning_rate": lambda left: 0.01 * left}
POLICIES = {
    "auto": {"policy": "auto", "batch_size": 8, "train_freq": 8, "gradient_steps": 1},
    "named": NAMED | {"batch_size": 8, "train_freq": 8, "policy_kwargs": {"net_arch": [8]}, "prioritized": True},
}
MEMORY = {"recurrent": {"size": 4, "length": 3, "burn_in": 1}}


class TwoPendulumTorques(gym.ActionWrapper):
    action_space = gym.spaces.Box(-1, 1, (2,))

    def action(self, action):
        return action.sum(keepdims=True)


class KilledError(Exception):
    pass


class Stop(BaseCallback):
    """Ends the program at a step: by a signal, or with no time to save anything."""

    def __init__(self, step, how):
        super().__init__()
        self.is_due = lambda: self.num_timesteps >= step  # not plain data, so no snapshot keeps it
        self.stop = partial(stop, how)

    def _on_step(self):
        if self.is_due():
            self.stop()
        return True


def stop(how):
    if how == "kill":
        raise KilledError
    signal.raise_signal(signal.SIGTERM)


def options(policy, env, **more):
    name = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    return {"policy": name, "seed": 3} | POLICIES[policy] | more


def on_env(make_env, steps, policy, snapshots, stop_at, callbacks=list, **more):
    env = make_env()
    model = NDQN(env=env, **options(policy, env, **more))
    return model.learn(steps, [*snapshots, *callbacks(), *([Stop(*stop_at)] if stop_at else [])])


def offline(steps, policy, snapshots, stop_at):
    model = NDQN(env=NoiseEnv(), **options(policy, NoiseEnv(), target_update_interval=7)).add_data(counting_log(30))
    return model.learn_offline(steps, [*snapshots, *([Stop(*stop_at)] if stop_at else [])])


class OwnLoop:
    """A program that can put its simulator back to any step. It pretrains at its first start alone."""

    def __init__(self):
        self.simulator_at = {}

    def __call__(self, steps, policy, snapshots, stop_at):
        env = InfoMaskEnv()
        chosen = options(policy, env, target_update_interval=7)
        model = NDQN.from_spaces(env.observation_space, env.action_space, steps, callback=snapshots, **chosen)
        if not any(each.has_resumed for each in snapshots):
            masks = np.ones((5, 9), bool)
            log = counting_log(5) | {"action_masks": masks, "next_action_masks": masks}
            model.add_data(log | {"observations": np.eye(5, 9), "next_observations": np.eye(5, 9)}).learn_offline(7)
        env, obs = deepcopy(self.simulator_at.get(model.num_timesteps) or (env, env.reset(seed=0)[0]))
        while model.num_timesteps < steps:
            self.simulator_at[model.num_timesteps] = deepcopy((env, obs))
            if stop_at and model.num_timesteps >= stop_at[0]:
                stop(stop_at[1])
            obs, reward, is_over, is_cut, _ = env.step(model.act(obs, env.mask))
            model.observe(obs, reward, is_over, is_cut, action_masks=env.mask)
            obs = env.reset()[0] if is_over or is_cut else obs
        return model


RUNS = {
    "dense rewards": (lambda: partial(on_env, partial(make_vec_env, "CartPole-v1", 2)), 160),
    "sparse rewards": (lambda: partial(on_env, partial(gym.make, "FrozenLake8x8-v1"), wait_for_rewards=8), 320),
    "masks": (lambda: partial(on_env, InfoMaskEnv), 160),
    "recurrence": (lambda: partial(on_env, partial(gym.make, "CartPole-v1"), **MEMORY), 144),
    "self-play": (lambda: partial(on_env, lambda: SelfPlayEnv(SavedNim()), callbacks=lambda: [SelfPlay(48)]), 160),
    "both seats": (lambda: partial(on_env, lambda: BothSeatsEnv(SavedNim())), 160),
    "a team": (lambda: partial(on_env, lambda: TeamVecEnv(Shifts())), 168),
    "branches": (lambda: partial(on_env, lambda: TwoPendulumTorques(gym.make("Pendulum-v1")), branches=True), 160),
    "own loop": (OwnLoop, 80),
    "offline": (lambda: offline, 40),
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", RUNS)
def test_a_run_that_stops_at_random_steps_ends_with_the_same_bits(kind, policy, tmp_path):
    rng, (make_program, steps) = random.Random(f"{kind} {policy}"), RUNS[kind]
    whole, program = make_program()(steps, policy, [], None), make_program()

    def snapshots():
        return [SnapshotCallback(tmp_path, steps=rng.randint(4, 24), resume=True, handle_signals=True, verbose=0)]

    for step in sorted(rng.sample(range(1, steps - 8), STOPS)):
        with pytest.raises((KilledError, TrainingInterrupted)):
            program(steps, policy, snapshots(), (step, rng.choice(["kill", "signal"])))
    assert int(max(tmp_path.glob("*.snapshot")).stem.rpartition("-")[2]) > 0
    resumed = program(steps, policy, snapshots(), None)

    assert whole._n_updates == resumed._n_updates > 0 and whole.exploration_rate == resumed.exploration_rate
    assert th.equal(weights(resumed), weights(whole))
    assert np.array_equal(resumed.replay_buffer.actions, whole.replay_buffer.actions)


class Fragile(Forgetful):
    """Its games are long, and end at different steps."""

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, bool(self.steps > 40 and obs[0] < 0.5), False, {}


@pytest.mark.parametrize(("env", "name", "value"), [(Forgetful, "n_steps", 1), (Fragile, "munchausen", True)])
def test_a_resume_keeps_what_auto_has_found(tmp_path, env, name, value):
    program = partial(on_env, env, 1400, "auto", train_freq=50)
    whole = program([], None)
    with pytest.raises(KilledError):
        program([SnapshotCallback(tmp_path, steps=100, resume=True, verbose=0)], (1320, "kill"))
    resumed = program([SnapshotCallback(tmp_path, steps=100, resume=True, verbose=0)], None)
    assert resumed.training_run.choices.chosen[name] == value
    assert th.equal(weights(resumed), weights(whole))


def test_an_offline_resume_after_learn_keeps_the_offline_settings(tmp_path):
    def program(*more):
        model = on_env(Forgetful, 120, "auto", [], None)
        return model.learn_offline(20, [SnapshotCallback(tmp_path, steps=4, resume=True, verbose=0), *more])

    with pytest.raises(KilledError):
        program(Stop(15, "kill"))
    assert program().conservative == 0.5
