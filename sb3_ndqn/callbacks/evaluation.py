"""Evaluating during training, as `ndqn eval` does afterwards."""

import math
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_ndqn.envs.adapters.adapting import AnyEnv, as_vec_env
from sb3_ndqn.envs.adapters.playing import prepare_to_play
from sb3_ndqn.ndqn import NDQN
from sb3_ndqn.persistence.callback_state import write_evaluations
from sb3_ndqn.use.scoring import Game, acting_for, play_games


def for_evaluation(env: AnyEnv) -> VecEnv:
    """Make a `VecEnv` of an env. One that is given stays as it is, as `predict` takes observations in any form."""
    return env if isinstance(env, VecEnv) else as_vec_env(env)


class Evaluation(EvalCallback):
    """An EvalCallback, with its log, files and events, that plays at an `epsilon` of its own."""

    def __init__(self, eval_env: AnyEnv, epsilon: float, **kwargs: Any) -> None:
        super().__init__(for_evaluation(eval_env), **kwargs)
        self.epsilon = epsilon
        self.evaluations = 0

    def evaluate(self, env: VecEnv) -> bool:
        """Play `n_eval_episodes` games, and record them. Return whether the events let training go on."""
        return self.record(self.play(env, self.n_eval_episodes))

    def play(self, env: VecEnv, count: int, give_up_at: float = math.inf) -> list[Game]:
        """Play `count` games with the present weights, or fewer if one's negative rewards add up to `give_up_at`."""
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, env)
        self.evaluations += 1
        act = acting_for(self.model, self.epsilon, [self.num_timesteps, self.evaluations])

        def act_and_show(obs: object, starts: np.ndarray) -> np.ndarray:
            env.render()
            return act(obs, starts)

        with ExitStack() as stack:
            if isinstance(self.model, NDQN):
                stack.callback(prepare_to_play(env))
            return list(play_games(env, act_and_show if self.render else act, count, give_up_at=give_up_at))

    def record(self, games: list[Game]) -> bool:
        """Log the games as one evaluation, keep the best model, and return whether the events let training go on."""
        self.last_mean_reward = fmean(game.score for game in games)
        self._log(games)
        goes_on = True
        if self.last_mean_reward > self.best_mean_reward:
            self.best_mean_reward = self.last_mean_reward
            if self.best_model_save_path is not None:
                self.model.save(Path(self.best_model_save_path, "best_model"))
            goes_on = self.callback_on_new_best is None or self.callback_on_new_best.on_step()
        return goes_on and self._on_event()

    def _log(self, games: list[Game]) -> None:
        scores, lengths = [game.score for game in games], [game.frames for game in games]
        successes = [game.is_success for game in games if game.is_success is not None]
        if self.log_path is not None:
            self.evaluations_timesteps.append(self.num_timesteps)
            self.evaluations_results.append(scores)
            self.evaluations_length.append(lengths)
            self.evaluations_successes += [successes] if successes else []
            write_evaluations(self)
        if self.verbose >= 1:
            reward = f"{fmean(scores):.2f} +/- {pstdev(scores):.2f}"
            print(f"Eval num_timesteps={self.num_timesteps}, episode_reward={reward}")
        self.logger.record("eval/mean_reward", fmean(scores))
        self.logger.record("eval/mean_ep_length", fmean(lengths))
        if successes:
            self.logger.record("eval/success_rate", fmean(successes))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
