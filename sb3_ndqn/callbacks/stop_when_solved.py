"""Ending a run once the policy, and not the lagging training mean, is good enough."""

import math
from statistics import fmean
from typing import Any

from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ndqn.acting.epsilon import exploring_at
from sb3_ndqn.checks import COUNT, Check, Number

_RECENT_GAMES = 4
SETTINGS: dict[str, Check] = {
    "score": Number(-math.inf),
    "start_at": Number(-math.inf, may_be_infinite=True),
    "every": COUNT,
    "games": COUNT,
    "epsilon": Number(0, 1),
}


class StopWhenSolved(EvalCallback):
    """An EvalCallback that stops training once an evaluation reaches `score` and further games confirm it.

    :param start_at: Evaluate only while the last 4 training games average at least this
    :param every: Env steps between those evaluations
    :param games: Games to confirm with. They are played as further evaluations, until their mean falls short.
    :param epsilon: Chance of a random action in all evaluation games
    :param eval_freq: Also evaluate every so many calls, however training goes. Off by default.
    :param confirm_env: Where to play the games that confirm, if `eval_env` is only a faster stand-in for it
    :param kwargs: EvalCallback's other arguments
    """

    def __init__(
        self,
        eval_env: VecEnv,
        score: float,
        start_at: float = -math.inf,
        every: int = 10_000,
        games: int = 20,
        epsilon: float = 0.001,
        eval_freq: int = 0,
        confirm_env: VecEnv | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(eval_env, eval_freq=1, deterministic=False, **kwargs)  # `_on_step` decides when
        given = {"score": score, "start_at": start_at, "every": every, "games": games, "epsilon": epsilon}
        self.score, self.start_at, self.every, self.games, self.epsilon = (
            SETTINGS[name](name, value) for name, value in given.items()
        )
        self.period = eval_freq
        self.confirm_env = confirm_env
        self.last_check = 0
        self.solved = False

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self.last_check = min(self.last_check, self.num_timesteps)  # `learn` may have restarted the count

    def _on_step(self) -> bool:
        is_due = self.period > 0 and self.n_calls % self.period == 0
        return self._check() if is_due or self._is_promising() else True

    def _on_training_end(self) -> None:
        if self.last_check < self.num_timesteps and self.best_model_save_path is not None:
            self._check()  # the final model may be the best, or the first to be evaluated

    def _is_promising(self) -> bool:
        if self.num_timesteps - self.last_check < self.every:
            return False
        recent = [game["r"] for game in self.model.ep_info_buffer or ()][-_RECENT_GAMES:]
        return (fmean(recent) if recent else -math.inf) >= self.start_at

    def _check(self) -> bool:
        """Evaluate, and say whether training goes on."""
        self.last_check = self.num_timesteps
        with exploring_at(self.model, self.epsilon):
            goes_on = super()._on_step()
            self.solved = self.last_mean_reward >= self.score and self._confirm()
        vars(self.model)["_is_solved"] = self.solved  # for its zip
        return goes_on and not self.solved

    def _confirm(self) -> bool:
        means: list[float] = []
        own = self.eval_env
        self.eval_env = self.confirm_env or own
        try:
            while len(means) * self.n_eval_episodes < self.games and (not means or fmean(means) >= self.score):
                super()._on_step()
                means.append(self.last_mean_reward)
        finally:
            self.eval_env = own
        confirmed = fmean(means) >= self.score
        if self.verbose >= 1:
            games = len(means) * self.n_eval_episodes
            print(f"{'Solved' if confirmed else 'Not solved yet'}: {fmean(means):.2f} over {games} more games")
        return confirmed
