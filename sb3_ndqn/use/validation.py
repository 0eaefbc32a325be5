"""Scoring a model on the data that it trained on, and on other data."""

import math
import statistics
from typing import Annotated, NamedTuple

from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ndqn.config.values import Range, check
from sb3_ndqn.envs.adapters.adapting import AnyEnv, as_vec_env
from sb3_ndqn.envs.adapters.playing import pass_masks
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.use.scoring import GreedyPolicy, interval, play_games


class Validation(NamedTuple):
    """A model's two mean scores. The `gap` is the first less the second, and its 95% interval is `gap` ± `margin`."""

    training: float
    validation: float
    gap: float
    margin: float

    def __str__(self) -> str:
        verdict = "The model does clearly worse on the validation env." * (self.gap > self.margin)
        scores = f"Training {self.training:.4g}, validation {self.validation:.4g}"
        return f"{scores}, gap {self.gap:.4g} ± {self.margin:.2g}. {verdict}".strip()


def validate(model: NDQN, training_env: AnyEnv, validation_env: AnyEnv, games: int = 100, seed: int = 0) -> Validation:
    """Play whole games with the best actions in both envs, and report how much of the score carries over.

    :param training_env: A copy of the env that the model trained on
    :param validation_env: The same env on other data, such as a later year of demand
    :param games: How many to play in each
    :param seed: The seed of both envs
    """
    games = check(Annotated[int, Range(2)], "games", games)
    means, margins = [], []
    for env in [_ready(model, given) for given in (training_env, validation_env)]:
        env.seed(seed)
        scores = [game.score for game in play_games(env, GreedyPolicy(model, None, seed).act, games)]
        means.append(statistics.fmean(scores))
        margins.append(max(interval(scores) or ()) - means[-1])
    return Validation(means[0], means[1], gap=means[0] - means[1], margin=math.hypot(*margins))


def _ready(model: NDQN, given: AnyEnv) -> VecEnv:
    env, run = as_vec_env(given), model.training_run
    if model.env is not None and env.unwrapped is model.env.unwrapped:
        raise ValueError("Playing in the model's own env would break off its training games. Pass a new copy.")
    normalizer = unwrap_vec_normalize(env)
    needs_one = run.normalizer.norm_obs if run.normalizer else bool(run.record.normalization)
    if (needs_one and normalizer is None) or (normalizer and (normalizer.training or normalizer.norm_reward)):
        raise ValueError(
            "A model that was trained under VecNormalize needs its own statistics, and raw rewards. Wrap each env with "
            "VecNormalize.load, and set its training and norm_reward to False."
        )
    return pass_masks(env)
