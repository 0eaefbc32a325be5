"""Ending a run once the policy, and not the lagging training mean, is good enough."""

import math
from statistics import fmean
from typing import Annotated, Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from typing_extensions import TypedDict

from sb3_ndqn.callbacks.evaluation import Evaluation
from sb3_ndqn.common.values import (
    Count,
    Finite,
    Fraction,
    Range,
    check_each,
)

_RECENT_GAMES = 4


class StopRule(TypedDict, total=False):
    score: Finite
    start_at: Annotated[float, Range(-math.inf, may_be_infinite=True)]
    every: Count
    games: Count
    epsilon: Fraction


class StopWhenSolved(Evaluation):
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
        confirm_env: VecEnv | gym.Env | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(eval_env, epsilon, eval_freq=1, **kwargs)  # `_on_step` decides when
        self.score, self.start_at, self.every, self.games, self.epsilon = check_each(
            StopRule, score=score, start_at=start_at, every=every, games=games, epsilon=epsilon
        )
        self.period = eval_freq
        self.confirm_env = DummyVecEnv([lambda: confirm_env]) if isinstance(confirm_env, gym.Env) else confirm_env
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
        goes_on = self.evaluate(self.eval_env)
        self.solved = self.last_mean_reward >= self.score and self._confirm()
        vars(self.model)["_is_solved"] = self.solved  # for its zip
        return goes_on and not self.solved

    def _confirm(self) -> bool:
        means: list[float] = []
        while len(means) * self.n_eval_episodes < self.games and (not means or fmean(means) >= self.score):
            self.evaluate(self.confirm_env or self.eval_env)
            means.append(self.last_mean_reward)
        confirmed = fmean(means) >= self.score
        if self.verbose >= 1:
            games = len(means) * self.n_eval_episodes
            print(f"{'Solved' if confirmed else 'Not solved yet'}: {fmean(means):.2f} over {games} more games")
        return confirmed
