"""Tianshou's DQN, set up to do the same work per step as SB3's."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch as th
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet
from tianshou.env.atari.atari_wrapper import wrap_deepmind
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step


def training(env_id: str, settings: dict[str, Any]) -> Callable[[int], None]:
    """A function that trains for that many more steps, with `settings` given in SB3's names."""
    is_atari = settings["policy"] == "CnnPolicy"
    env: Any = wrap_deepmind(gym.make(env_id)) if is_atari else gym.make(env_id)
    shape, actions = env.observation_space.shape, int(env.action_space.n)
    if is_atari:
        network = ScaledObsInputActionReprNet(DQNet(*shape, action_shape=actions))
        storage = {"ignore_obs_next": True, "save_only_last_obs": True, "stack_num": 4}
    else:
        network = Net(state_shape=shape, action_shape=actions, hidden_sizes=settings["policy_kwargs"]["net_arch"])
        storage = {}
    train_freq, gradient_steps = settings["train_freq"], settings.get("gradient_steps", 1)
    policy = DiscreteQLearningPolicy(
        model=network, action_space=env.action_space, eps_training=settings["exploration_final_eps"]
    )
    algorithm = DQN(
        policy=policy,
        optim=AdamOptimizerFactory(lr=settings["learning_rate"]),
        target_update_freq=max(settings["target_update_interval"] // train_freq, 1) * gradient_steps,
        is_double=False,
        huber_loss_delta=1.0,
    ).to("cuda" if th.cuda.is_available() else "cpu")
    buffer = VectorReplayBuffer(settings["buffer_size"], 1, **storage)
    collector = Collector(algorithm, DummyVectorEnv([lambda: env]), buffer, exploration_noise=True)
    collector.collect(n_step=settings["learning_starts"], random=True, reset_before_collect=True)

    def train(steps: int) -> None:
        with policy_within_training_step(policy):
            for _ in range(steps // train_freq):
                collector.collect(n_step=train_freq)
                for _ in range(gradient_steps):
                    algorithm.update(buffer, settings["batch_size"])

    return train
