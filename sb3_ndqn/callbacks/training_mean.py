"""Stopping at a mean training score, and keeping the model that had the best."""

import math
from collections import deque
from pathlib import Path
from statistics import fmean
from typing import Annotated

from stable_baselines3.common.callbacks import BaseCallback
from typing_extensions import TypedDict

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.config.values import Range, check_each
from sb3_ndqn.envs.vec_envs import warn_without_monitor
from sb3_ndqn.infos import games_in
from sb3_ndqn.transition import is_exploring_actors


class MeanRule(TypedDict, total=False):
    score: Annotated[float, Range(-math.inf, may_be_infinite=True)]
    games: Annotated[int, Range(1, 10**5)]


class StopAtMean(BaseCallback):
    """Stops once the last `games` whole training games average `score`.

    :param save_path: Where to keep the model as it was at the best such mean
    """

    def __init__(
        self, score: float = math.inf, games: int = 100, save_path: str | Path | None = None, verbose: int = 1
    ) -> None:
        super().__init__(verbose)
        self.score, games = check_each(MeanRule, score=score, games=games)
        self.recent: deque[float] = deque(maxlen=games)
        self.best_mean = -math.inf
        self.save_path = save_path

    def state_dict(self) -> StateDict:
        """Return the latest scores, and their best mean so far."""
        return {"recent": list(self.recent), "best_mean": self.best_mean}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on with the scores of a snapshot."""
        self.recent = deque(state["recent"], self.recent.maxlen)
        self.best_mean = state["best_mean"]

    def _on_training_start(self) -> None:
        warn_without_monitor(self.training_env, "StopAtMean sees no games")

    def _on_step(self) -> bool:
        if is_exploring_actors(self.locals["infos"]):
            return True
        scores = [float(game["r"]) for game in games_in(self.locals["infos"])]
        self.recent.extend(filter(math.isfinite, scores))  # a NaN would end the resumed run too
        if not scores or len(self.recent) != self.recent.maxlen:
            return True
        mean = fmean(self.recent)
        if mean > self.best_mean:
            self.best_mean = mean
            if self.save_path is not None:
                self.model.save(self.save_path)
        if mean >= self.score and self.verbose >= 1:
            print(f"Stopping: the last {len(self.recent)} games average {mean:.2f}")
        return mean < self.score
