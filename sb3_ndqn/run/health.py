"""The Health part: it warns, once each, of values that diverge and of scores that are no better than random play's."""

import math
import statistics
import warnings
from collections import deque
from collections.abc import Callable

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ndqn.aliases import Info, StateDict
from sb3_ndqn.config.options import Config
from sb3_ndqn.envs.vec_envs import members_have
from sb3_ndqn.infos import games_in
from sb3_ndqn.replay.buffer import CompressedReplayBuffer

# Values have diverged beyond all of these.
_TIMES_ANY_RETURN, _TIMES_THE_FIRST, _AT_LEAST = 5, 10, 10.0
_MOSTLY_RANDOM = 0.8  # an epsilon at which games still count as the warm-up's
_FEWEST_STEPS, _FEWEST_RANDOM_GAMES, _FEWEST_GAMES, _MOST_GAMES = 5_000, 5, 20, 100
_STANDARD_ERRORS = 3
_GAMES_PER_LOOK = 10
_LATE = 0.75  # the share of a run after which a score should have risen
_OPT_OUT = "opponent_changes"
_WORSE = (
    "The score stays under that of random play",
    "Use the policy 'auto', or scale the observations and rewards to about 1.",
)
_FLAT = (
    "The score stays flat, at about that of random play",
    "Make sure that the observations show what the reward depends on, or train for longer.",
)


class ValueWatch:
    def __init__(self) -> None:
        self.limit: float | None = None  # infinite once it has warned

    def see(self, max_q: float, step: int, largest_return: Callable[[], float]) -> None:
        """`largest_return` may be slow: it is asked only when the values pass the limit that it last gave."""
        if self.limit is None:  # what the first weights say is no fault of training
            self.limit = max(_TIMES_THE_FIRST * abs(max_q), _AT_LEAST)
        if abs(max_q) <= self.limit:
            return
        bound = largest_return()
        self.limit = max(self.limit, _TIMES_ANY_RETURN * bound)
        if abs(max_q) > self.limit:
            self.limit = math.inf
            warnings.warn(
                f"The values are diverging: at step {step:,} the mean max Q is {max_q:.3g}, and the rewards seen "
                f"cannot add up to more than {bound:.3g}. Lower learning_rate, raise target_update_interval, and keep "
                "double=True. If observations are large, use the policy 'auto' or autoscale=True.",
                stacklevel=2,
            )


class ScoreWatch:
    def __init__(self) -> None:
        self.random: list[float] = []  # the scores of the warm-up
        self.random_steps = 0  # of those games
        self.warm_up_steps = 0
        self.recent: deque[float] = deque(maxlen=_MOST_GAMES)
        self.games = 0  # that `recent` has taken
        self.is_settled = False

    def see_warm_up(self, games: list[Info], step: int) -> None:
        self.warm_up_steps = step
        for game in games:
            self.random_steps += int(game.get("l", 0))
            if len(self.random) < 10 * _MOST_GAMES:
                self.random.append(float(game["r"]))

    def see(self, games: list[Info], step: int, total: float, env: VecEnv | None) -> None:
        if self.is_settled or step < total / 4:
            return
        self.recent.extend([float(game["r"]) for game in games])
        self.games += len(games)
        is_due = self.games % _GAMES_PER_LOOK < len(games)
        if not is_due or step < max(total / 2, _FEWEST_STEPS) or not self._has_fair_samples():
            return
        is_worse = self._is_clearly_worse()
        if not (is_worse or (step >= _LATE * total and self._is_flat())):
            return
        self.is_settled = True
        if env is None or not (members_have(env, _OPT_OUT) and any(env.get_attr(_OPT_OUT))):
            verdict, advice = _WORSE if is_worse else _FLAT
            warnings.warn(
                f"{verdict}: at step {step:,} the last {len(self.recent)} games average "
                f"{statistics.fmean(self.recent):.4g}, and the {len(self.random)} of the warm-up "
                f"{statistics.fmean(self.random):.4g}. Run `ndqn check` on the env. {advice}",
                stacklevel=2,
            )

    def _has_fair_samples(self) -> bool:
        # If most of the warm-up went into games that outlasted it, those that ended are the short ones.
        is_fair = 2 * self.random_steps >= self.warm_up_steps
        return is_fair and len(self.random) >= _FEWEST_RANDOM_GAMES and len(self.recent) >= _FEWEST_GAMES

    def _errors(self) -> tuple[float, float]:
        """Return the standard errors of the warm-up's mean, and of the recent games' lead over it."""
        random, recent = np.array(self.random), np.array(self.recent)
        random_error = random.std(ddof=1) / math.sqrt(len(random)) + 1e-6 * abs(random.mean())
        return random_error, math.hypot(random_error, recent.std(ddof=1) / math.sqrt(len(recent)))

    def _lead(self) -> float:
        return statistics.fmean(self.recent) - statistics.fmean(self.random)

    def _is_flat(self) -> bool:
        return len(self.random) >= _FEWEST_GAMES and self._lead() <= self._errors()[1] / 2

    def _is_clearly_worse(self) -> bool:
        if (lead := self._lead()) >= 0:  # the usual case, seen quickly
            return False
        random_error, error = self._errors()
        margin = _STANDARD_ERRORS * (1 + (_STANDARD_ERRORS**2 + 1) / (4 * (len(self.random) - 1)))  # about Student's t
        # The mean alone would also fall from a rare penalty that the warm-up happened to miss.
        is_usual = statistics.median(self.recent) < statistics.fmean(self.random) - 2 * random_error
        return bool(is_usual and -lead > margin * error)


class Health:
    """It only reads, so a run is the same with and without it."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.values, self.scores = ValueWatch(), ScoreWatch()

    def is_warming_up(self, step: int, learning_starts: int, epsilon: float) -> bool:
        """Say whether games still count as random play. Afterwards, only steps that end a game matter here."""
        return step <= learning_starts or (epsilon >= _MOSTLY_RANDOM and not self.scores.games)

    def see_step(
        self, infos: list[Info], step: int, learning_starts: int, epsilon: float, total: float, env: VecEnv | None
    ) -> None:
        games = games_in(infos)
        if self.is_warming_up(step, learning_starts, epsilon):
            self.scores.see_warm_up(games, step)
        elif games:
            self.scores.see(games, step, total, env)

    def state_dict(self) -> StateDict:
        return {"limit": self.values.limit, "scores": vars(self.scores) | {"recent": list(self.scores.recent)}}

    def load_state_dict(self, state: StateDict) -> None:
        self.values.limit = state["limit"]
        vars(self.scores).update(state["scores"], recent=deque(state["scores"]["recent"], _MOST_GAMES))


def largest_return(buffer: ReplayBuffer, config: Config, normalizer: VecNormalize | None, step: int) -> float:
    """The size of the return if every step paid the largest reward in the replay, as the learner gets it."""
    reward, bonus, pull = _largest(buffer.rewards[: buffer.size()]), 0.0, config.conservative
    if isinstance(buffer, CompressedReplayBuffer):
        bonus = _largest(buffer.table["bonuses"]) if "bonuses" in buffer.notes else 0.0
        if buffer.demonstrations is not None:
            reward, pull = max(reward, _largest(buffer.demonstrations.rewards)), pull + config.imitation
    if normalizer is not None and normalizer.norm_reward:
        reward = normalizer.clip_reward
    reward = min((reward + bonus) * config.reward_scale, config.reward_clip or math.inf)
    reward += pull + bool(config.munchausen)  # these losses move values as a reward of about that size would
    steps = max(step, buffer.size() * buffer.n_envs)
    return reward * (min(1 / (1 - config.gamma), steps) if config.gamma < 1 else steps)


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0))
