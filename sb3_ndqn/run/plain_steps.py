"""A short cut through the steps of a small model, which would otherwise spend most of their time in Python."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_ndqn.envs.source import Outcome
from sb3_ndqn.envs.vec_envs import final_observations
from sb3_ndqn.infos import TIMEOUT, timeouts_in
from sb3_ndqn.native.team import kernels
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.run.play import Choice
from sb3_ndqn.run.run import Run
from sb3_ndqn.spaces.masks import mask_in


class PlainSteps:
    """Acts with one kernel and stores with another, for one rollout of a Run that `has_plain_steps`.

    It gives what the Run's own verbs would. A step that needs more, or that must be refused, is left to those.

    :param has_callbacks: Whether a user's code runs between the steps, and so may change the network
    """

    def __init__(self, run: Run, has_callbacks: bool) -> None:
        self._run = run
        self._has_callbacks = has_callbacks
        self._q_values: Callable[[np.ndarray, np.random.Generator], np.ndarray] | None = None
        self._write = kernels("flat_replay").store_step
        self._no_news = [{TIMEOUT: False}] * run.n_envs
        self._no_timeouts = np.zeros(run.n_envs, bool)

    def act(self, warm_up: int) -> Choice:
        run = self._run
        if run.progress.steps < warm_up or run.masks.source is not None:
            return run.act(warm_up)
        run.player.last_values = None
        actions = run.player.explorer.act(self._greedy, run.progress.epsilon)
        return Choice(actions, actions)

    def observe(self, buffer_actions: np.ndarray, outcome: Outcome, buffer: Any) -> None:
        run, progress = self._run, self._run.progress
        obs, _, dones, infos = outcome
        has_news = infos != self._no_news
        is_plain = buffer is run.replay_buffer and run.masks.source is None
        if not (is_plain and self._store(buffer_actions, outcome, buffer, has_news)):
            run.observe(buffer_actions, outcome, buffer)
            return
        if has_news:
            progress.note_games(infos, dones)
            run.health.see_step(infos, progress.steps, run.warm_up, progress.epsilon, progress.call.end, run.env)
        progress.obs = progress.raw_obs = obs
        progress.note_remaining()
        run.advance()

    def _store(self, actions: np.ndarray, outcome: Outcome, buffer: CompressedReplayBuffer, has_news: bool) -> bool:
        obs, rewards, dones, infos = outcome
        next_obs, timeouts = obs, self._no_timeouts
        if has_news:
            try:
                if mask_in(infos[0]) is not None:
                    return False
                next_obs = final_observations(obs, dones, infos)
            except (TypeError, ValueError):  # the Source meets it too, and marks it as the env's
                return False
            timeouts = timeouts_in(infos) if buffer.handle_timeout_termination else timeouts
        return buffer.store_by(self._write, self._run.progress.obs, next_obs, obs, actions, rewards, dones, timeouts)

    def _greedy(self) -> np.ndarray:
        player, obs = self._run.player, self._run.progress.obs
        if self._has_callbacks or self._q_values is None:
            self._q_values = player.weights.bound_pass(obs)
        values = player.legal_values(obs, None) if self._q_values is None else self._q_values(obs, player.rng)
        player.last_values = values
        return values.argmax(2).ravel()
