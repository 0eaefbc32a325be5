"""The wiring: from checked options and spaces to the parts of a model."""

from collections.abc import Mapping
from typing import NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ndqn.acting.guides import LLL, Bootstrap, CountBonus, EValueBonus, Guide
from sb3_ndqn.config.extensions import settings_of
from sb3_ndqn.config.options import Config
from sb3_ndqn.config.rules import check_with_branches
from sb3_ndqn.envs.games.amendments import passes_turns
from sb3_ndqn.networks.cell_codes import is_grid
from sb3_ndqn.persistence.replay_file import check_sampler
from sb3_ndqn.replay import making
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.spaces.actions import Actions, actions_for
from sb3_ndqn.spaces.masks import Masks
from sb3_ndqn.spaces.observations import by_key


class Site(NamedTuple):
    """What a Run is built on: the model's attributes of the same names."""

    observation_space: spaces.Space
    action_space: spaces.Space
    policy_class: type[BasePolicy]
    device: th.device
    n_envs: int
    env: VecEnv | None
    replay_buffer: ReplayBuffer | None

    @classmethod
    def of(cls, model: object) -> "Site":
        return cls(*(getattr(model, name) for name in cls._fields))


def make_actions(config: Config, space: spaces.Space) -> Actions:
    actions = actions_for(space, config.bins, config.branches)
    if actions.index_shape:
        check_with_branches(config)
    return actions


def make_guides(config: Config, space: spaces.Space, actions: int) -> list[Guide]:
    """Make the guides that the options ask for, in the order in which they steer."""
    guides, ensemble, exploration, bonus = list[Guide](), config.ensemble, config.exploration, config.bonus
    if isinstance(ensemble, Mapping):
        guides.append(Bootstrap(ensemble["heads"], ensemble["mask_probability"]))
    if exploration["kind"] == "lll":
        guides.append(LLL(space, actions, **settings_of(exploration)))
    if bonus is not None and bonus["kind"] == "counts":
        guides.append(CountBonus(space, **settings_of(bonus)))
    elif bonus is not None:
        guides.append(EValueBonus(space, actions, **settings_of(bonus)))
    return guides


def make_buffer(config: Config, site: Site, actions: Actions, masks: Masks, guides: list[Guide]) -> ReplayBuffer:
    if config.sampler is not None:
        check_sampler(making.make_sampler(config))
    notes = {name: column for guide in guides for name, column in guide.columns().items()}
    both = site.observation_space, actions.flat
    buffer = making.make_buffer(config, notes, both, site.device, site.n_envs, site.env)
    if isinstance(buffer, CompressedReplayBuffer):
        buffer.masks = masks
    return buffer


def check_turns(config: Config, env: VecEnv | None) -> None:
    """Refuse the options that would take the opponent's moves in a game for the player's own."""
    is_foreign = not issubclass(config.replay_buffer_class or CompressedReplayBuffer, CompressedReplayBuffer)
    if (config.recurrent or is_foreign) and passes_turns(env):
        raise ValueError(
            f"{'recurrent' if config.recurrent else 'replay_buffer_class'} cannot follow a game from both seats. "
            "Drop it, or train on sb3_ndqn.envs.SelfPlayEnv(game) with the callback SelfPlay."
        )


def check_cell_codes(config: Config, normalizer: VecNormalize | None) -> None:
    if config.cell_codes and normalizer is not None and normalizer.norm_obs:
        parts = by_key(normalizer.venv.observation_space)
        if any(is_grid(parts[key]) for key in by_key(normalizer.obs_rms)):
            raise ValueError(
                "VecNormalize would turn a grid's codes into fractions. Drop it or cell_codes, or leave the grid "
                "out of norm_obs_keys."
            )
