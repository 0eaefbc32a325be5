"""Short seeded runs that between them use NDQN's options, through its public names alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize
from two_trees import Settings, loaded_model, new_model

if TYPE_CHECKING:
    from sb3_ndqn import NDQN

STEPS = 120
QUICK: Settings = {
    "learning_starts": 24,
    "batch_size": 8,
    "buffer_size": 96,  # so that the replay wraps around
    "target_update_interval": 24,
    "learning_rate": 0.003,
    "exploration_fraction": 0.5,
    "seed": 0,
}
VECTOR = spaces.Box(-1, 1, (3,), np.float32)
FRAME = spaces.Box(0, 255, (40, 40, 1), np.uint8)


class RandomEnv(gym.Env):
    """Moves at random between six observations. Episodes end by chance, or at a time limit."""

    def __init__(self, observation_space: spaces.Space = VECTOR, action_space: spaces.Space | None = None) -> None:
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Settings | None = None) -> tuple[Any, Settings]:
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, Settings]:
        self.steps += 1
        reward = self.np_random.normal() + 0.3 * float(np.sum(action))
        return self.observe(), reward, self.np_random.random() < 0.1, self.steps == 7, {}

    def observe(self) -> Any:
        self.legal = self.np_random.permutation(4) < 2
        self.observation_space.seed(int(self.np_random.integers(6)))
        obs = self.observation_space.sample()
        return (
            obs | {"action_mask": self.legal.astype(np.int8)} if isinstance(obs, dict) and "action_mask" in obs else obs
        )


class MethodMaskEnv(RandomEnv):
    def action_masks(self) -> np.ndarray:
        return self.legal


def envs(make: str | Callable[..., gym.Env], count: int = 1, **arguments: object) -> Callable[[], VecEnv]:
    return partial(make_vec_env, make, count, env_kwargs=arguments)


def stacked_frames() -> VecEnv:
    return VecFrameStack(envs(RandomEnv, 2, observation_space=FRAME)(), 4)


def learn(settings: Settings) -> "NDQN":
    return new_model(**settings).learn(STEPS)


def learn_with_own_sample(settings: Settings) -> "NDQN":
    stock: Any = type(new_model(**settings).replay_buffer)

    class HalvedRewards(stock):
        def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
            batch = super().sample(batch_size, env)
            return batch._replace(rewards=batch.rewards / 2)

    return learn(settings | {"replay_buffer_class": HalvedRewards})


def learn_with_changes(settings: Settings) -> "NDQN":
    model = learn(settings)
    changes = {"gamma": 0.8, "n_steps": 5, "batch_size": 6, "tau": 0.5, "target_update_interval": 8}
    changes |= {"max_grad_norm": 0.1, "double": False, "huber_delta": 0.3, "reward_scale": 2.0, "gradient_steps": 2}
    for name, value in changes.items():
        setattr(model, name, value)
    model.lr_schedule = lambda _: 0.01
    return model.learn(STEPS, reset_num_timesteps=False)


def learn_across_a_save(settings: Settings) -> "NDQN":
    model = learn(settings)
    with TemporaryDirectory() as folder:
        model.save(Path(folder, "model.zip"))
        model.save_replay_buffer(Path(folder, "replay.pkl"))
        model = loaded_model(Path(folder, "model.zip"), env=settings["env"])
        model.load_replay_buffer(Path(folder, "replay.pkl"))
    return model.learn(STEPS, reset_num_timesteps=False)


@dataclass(frozen=True)
class Mix:
    make_env: Callable[[], VecEnv]
    settings: Settings
    train: Callable[[Settings], "NDQN"] = learn
    threads: int = 1

    def trained(self) -> "NDQN":
        th.set_num_threads(self.threads)
        env = self.make_env()
        space = env.observation_space
        is_dict, is_image = isinstance(space, spaces.Dict), len(space.shape or ()) == 3
        policy = "MultiInputPolicy" if is_dict else "CnnPolicy" if is_image else "MlpPolicy"
        return self.train(QUICK | {"policy": policy, "env": env} | self.settings)


CARTPOLE, CARTPOLES, RANDOM = envs("CartPole-v1"), envs("CartPole-v1", 3), envs(RandomEnv, 2)
METHOD_MASK = envs(MethodMaskEnv, 2)
KEY_MASK = envs(RandomEnv, 2, observation_space=spaces.Dict(vector=VECTOR, action_mask=spaces.MultiBinary(4)))
DICT = envs(RandomEnv, 2, observation_space=spaces.Dict(image=FRAME, vector=VECTOR, choice=spaces.Discrete(3)))
QR: Settings = {"head": {"kind": "qr", "quantiles": 9}}
ENSEMBLE: Settings = {"ensemble": {"heads": 3, "prior_scale": 1}}
COMPACT: Settings = {"torso": "compact", "downscale": 2, "center_frames": True, "precision": "fp32"}
RAINBOW: Settings = {"head": "c51", "prioritized": True, "noisy": True}
IMPALA: Settings = {"kind": "impala", "width": 0.25, "pool": 2, "norm": "spectral"}
NORMED: Settings = {"kind": "data_efficient", "norm": "layer", "activation": "prelu", "init": "orthogonal"}

MIXES = {
    "defaults": Mix(CARTPOLE, {}),
    "defaults on images": Mix(stacked_frames, {}),
    "extras off": Mix(CARTPOLE, {"n_steps": 1, "double": False, "dueling": False}),
    "mse, soft target, clipping": Mix(RANDOM, {"loss": "mse", "tau": 0.3, "max_grad_norm": 0.1}),
    "past 64 updates": Mix(CARTPOLE, {"train_freq": 1}),
    "c51": Mix(RANDOM, {"head": "c51"}),
    "qr": Mix(RANDOM, QR | {"huber_delta": 0.5}),
    "iqn": Mix(RANDOM, {"head": "iqn"}),
    "iqn, noisy, no double": Mix(RANDOM, {"head": "iqn", "noisy": True, "double": False}),
    "prioritized": Mix(RANDOM, {"prioritized": True}),
    "noisy": Mix(RANDOM, {"noisy": True, "epsilon": 0}),
    "munchausen": Mix(RANDOM, {"munchausen": True}),
    "augment": Mix(stacked_frames, COMPACT | {"augment": True}),
    "ensemble with prior": Mix(RANDOM, ENSEMBLE),
    "separate heads, prioritized": Mix(RANDOM, QR | {"ensemble": {"heads": 3, "shared": False}, "prioritized": True}),
    "counts, scaled and clipped": Mix(RANDOM, {"bonus": "counts", "reward_scale": 2, "reward_clip": 1.5}),
    "counts on images": Mix(stacked_frames, COMPACT | {"bonus": "counts"}),
    "e_values": Mix(RANDOM, {"bonus": "e_values"}),
    "lll": Mix(RANDOM, {"exploration": "lll"}),
    "exploration_repeat": Mix(CARTPOLES, {"exploration_repeat": 20, "exploration_final_eps": 0.5}),
    "mask method": Mix(METHOD_MASK, {"munchausen": True}),
    "mask method, ensemble, lll": Mix(METHOD_MASK, ENSEMBLE | {"exploration": "lll"}),
    "mask key": Mix(KEY_MASK, {}),
    "Dict observations": Mix(DICT, {"augment": True, "precision": "fp32"}),
    "Discrete from -2": Mix(envs(RandomEnv, action_space=spaces.Discrete(4, start=-2)), {}),
    "MultiDiscrete actions": Mix(envs(RandomEnv, action_space=spaces.MultiDiscrete([2, 3])), {}),
    "VecNormalize": Mix(lambda: VecNormalize(CARTPOLES()), {}),
    "eight envs": Mix(envs(RandomEnv, 8), {"train_freq": 1}),
    "by episode": Mix(envs(RandomEnv), {"train_freq": (1, "episode"), "gradient_steps": -1}),
    "gradient_steps": Mix(RANDOM, {"gradient_steps": 3}),
    "gradient_steps, rainbow": Mix(RANDOM, RAINBOW | {"gradient_steps": 3}),
    "parallel": Mix(stacked_frames, COMPACT | {"parallel": True}, threads=2),
    "parallel, prioritized": Mix(RANDOM, {"parallel": True, "prioritized": True, "gradient_steps": 2}, threads=2),
    "bf16": Mix(stacked_frames, COMPACT | {"precision": "bf16"}),
    "compact, kept decoded": Mix(stacked_frames, COMPACT | {"replay_buffer_kwargs": {"keep_decoded": True}}),
    "nature": Mix(stacked_frames, {"torso": "nature", "dueling": False, "precision": "fp32"}),
    "data_efficient, layer norm": Mix(stacked_frames, {"torso": NORMED, "precision": "fp32"}),
    "impala, spectral norm": Mix(stacked_frames, {"torso": IMPALA, "downscale": 2, "precision": "fp32"}),
    "schedules as points": Mix(RANDOM, {"learning_rate": {0: 0.01, 80: 0.001}, "epsilon": {0: 1, 50: 0.5, 90: 0.1}}),
    "schedule as a function": Mix(RANDOM, {"learning_rate": lambda left: 0.01 * left}),
    "SB3's buffer": Mix(RANDOM, {"replay_buffer_class": ReplayBuffer, "n_steps": 1}),
    "SB3's n-step buffer": Mix(RANDOM, {"replay_buffer_class": NStepReplayBuffer}),
    "HER": Mix(envs(BitFlippingEnv, n_bits=4, max_steps=4), {"replay_buffer_class": HerReplayBuffer, "n_steps": 1}),
    "own sample": Mix(RANDOM, {"gradient_steps": 2}, learn_with_own_sample),
    "own sample, prioritized": Mix(RANDOM, {"prioritized": True, "gradient_steps": 2}, learn_with_own_sample),
    "changed mid-run": Mix(RANDOM, {}, learn_with_changes),
    "save, load, train on": Mix(RANDOM, RAINBOW | ENSEMBLE | {"bonus": "counts"}, learn_across_a_save),
    "save, load, train on images": Mix(stacked_frames, COMPACT, learn_across_a_save),
}
