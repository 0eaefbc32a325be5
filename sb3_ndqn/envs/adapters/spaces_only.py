"""What a model from `from_spaces` has in place of an env, as SB3 and its callbacks ask one for the spaces."""

from copy import deepcopy
from typing import Any, NoReturn

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.envs.vec_envs import members_of


class SpacesOnly(gym.Env):
    """An env that cannot be played. SB3 resets it as a run begins, and nothing is learnt from that observation."""

    def __init__(self, observation_space: object, action_space: object) -> None:
        if not isinstance(observation_space, spaces.Space) or not isinstance(action_space, spaces.Space):
            raise TypeError(
                "from_spaces takes two spaces of gymnasium.spaces, such as Box(-1, 1, (4,)) and Discrete(2). "
                f"Got {observation_space!r} and {action_space!r}."
            )
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        return deepcopy(self.observation_space).sample(), {}

    def step(self, action: object) -> NoReturn:
        raise RuntimeError("A model made by from_spaces has no env to play. Give it one with set_env.")

    def state_dict(self) -> StateDict:
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        pass


def is_spaces_only(env: VecEnv | None) -> bool:
    return env is not None and any(isinstance(member.unwrapped, SpacesOnly) for member in members_of(env))
