"""SBX's DQN, set up to do the same work per step as SB3's. It does a little less, as it cannot clip gradients."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
from sbx import DQN


def training(env: Any, settings: dict[str, Any]) -> Callable[[int], None]:
    """A function that trains for that many more steps, with `settings` given in SB3's names."""
    model = DQN(env=env, seed=0, **settings)
    # SBX reads only the first width of net_arch, and always makes two layers of it.
    widths = [*env.observation_space.shape, *settings["policy_kwargs"]["net_arch"], env.action_space.n]
    expected = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
    if (size := sum(leaf.size for leaf in jax.tree.leaves(model.policy.qf_state.params))) != expected:
        raise ValueError(f"SBX's network has {size} weights, and SB3's has {expected}.")

    def train(steps: int) -> None:
        model.learn(steps, reset_num_timesteps=False)
        jax.block_until_ready(model.policy.qf_state)  # JAX returns before its work is done

    train(settings["learning_starts"] + settings["train_freq"])
    DQN.soft_update(model.tau, model.policy.qf_state)  # or the first update of the target would compile in a round
    return train
