"""Obeying the overrides by which SB3's users change a step of DQN."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ndqn.envs.source import Outcome
from sb3_ndqn.run.play import Choice
from sb3_ndqn.run.run import Run
from sb3_ndqn.spaces.fitting import NUMERIC
from sb3_ndqn.transition import is_exploring_actors

_STOCK_SAMPLES = {kind.sample for kind in (*NUMERIC, spaces.Tuple, spaces.Dict)}


class Overridden(NamedTuple):
    """Takes a step through a model's private methods, in SB3's order. Those not overridden lead to the Run."""

    run: Run
    sample_action: Callable[..., tuple[np.ndarray, np.ndarray]]
    update_info_buffer: Callable[..., None]
    store_transition: Callable[..., None]
    update_current_progress_remaining: Callable[[int, int], None]
    on_step: Callable[[], None]

    def act(self, warm_up: int) -> Choice:
        return Choice(*self.sample_action(warm_up, None, self.run.n_envs))

    def observe(self, buffer_actions: np.ndarray, outcome: Outcome, buffer: ReplayBuffer) -> None:
        if not is_exploring_actors(outcome.infos):
            self.update_info_buffer(outcome.infos, outcome.dones)
        self.store_transition(buffer, buffer_actions, *outcome)
        self.update_current_progress_remaining(self.run.progress.steps, self.run.progress.call.end)
        self.on_step()


def has_own_sample(space: spaces.Space) -> bool:
    """Tell whether the user has replaced the way in which the space draws a random action."""
    return getattr(space.sample, "__func__", None) not in _STOCK_SAMPLES


def users_choice(run: Run, choose: Callable[[], tuple[np.ndarray, np.ndarray]]) -> Choice:
    """Choose the actions as SB3 does, through the user's `predict` or `sample`."""
    run.play.source.masks(run.progress.obs)  # which also checks the observation
    if run.masks.apply or run.player.steers:
        raise ValueError(
            "Training would choose actions through your own predict or sample, which knows nothing of action "
            "masks, ensemble, recurrent or exploration='lll'. Drop the override, or those."
        )
    if isinstance(run.actions.space, spaces.Box):
        raise ValueError(
            "Training would choose actions through your own predict or sample, which SB3 would then rescale as for "
            "SAC. Drop the override, or make the actions discrete with an ActionWrapper."
        )
    run.player.last_values = None
    actions, _ = choose()
    return Choice(actions, run.actions.encode(actions))
