"""Ending a run once the policy, and not the lagging training mean, is good enough."""

import math
from statistics import fmean
from typing import Annotated, Any

from typing_extensions import TypedDict

from sb3_ndqn.aliases import StateDict
from sb3_ndqn.callbacks.evaluation import Evaluation, for_evaluation
from sb3_ndqn.config.values import Count, Finite, Flag, Fraction, Positive, Range, check_each
from sb3_ndqn.envs.adapters.adapting import AnyEnv
from sb3_ndqn.use.scoring import Game, interval

_RECENT_GAMES = 4
_RESULTS = ("evaluations_timesteps", "evaluations_results", "evaluations_length", "evaluations_successes")
_STATE = (*_RESULTS, "best_mean_reward", "last_mean_reward", "evaluations", "last_check", "solved")


class StopRule(TypedDict, total=False):
    score: Finite
    start_at: Annotated[float, Range(-math.inf, may_be_infinite=True)]
    every: Count
    games: Count
    epsilon: Fraction
    sequential: Flag
    give_up_at: Positive | None


def verdict(scores: list[float], training_scores: list[float], target: float, most: int) -> bool | None:
    """Tell whether these games show a mean of `target`, or return None if it takes more games.

    Half of `most` games are enough if the 95% interval of their mean clears the target. Training games are played
    with exploration and older weights, so if even they reach it, they count too.
    """
    if fmean(scores) < target or len(scores) >= most:
        return fmean(scores) >= target
    evidence = scores + (training_scores if training_scores and fmean(training_scores) >= target else [])
    bounds = interval(evidence) if 2 * len(evidence) >= most else None
    return True if bounds is not None and bounds[0] >= target else None


class StopWhenSolved(Evaluation):
    """An EvalCallback that stops training once an evaluation reaches `score` and further games confirm it.

    :param eval_env: The env to evaluate on, with the same wrappers as in training
    :param score: The mean score of whole games that counts as solved
    :param start_at: Evaluate only while the last 4 training games average at least this
    :param every: Env steps between those evaluations
    :param games: How many further games must confirm a success. They stop early once their mean is below `score`.
    :param epsilon: Chance of a random action in all evaluation games
    :param eval_freq: Also evaluate every so many steps of the vector env, however training goes. Off by default.
    :param confirm_env: Where to play the games that confirm, if `eval_env` is only a faster stand-in for it
    :param sequential: Play one game on each env at a time, and decide as soon as the answer is clear. `games` is then
        the most that one test plays. Only whole sets of `n_eval_episodes` games are logged as evaluations.
    :param give_up_at: With `sequential`, a test fails as soon as the negative rewards within one game add up to this
    :param kwargs: EvalCallback's other arguments
    """

    def __init__(
        self,
        eval_env: AnyEnv,
        score: float,
        start_at: float = -math.inf,
        every: int = 10_000,
        games: int = 20,
        epsilon: float = 0.001,
        eval_freq: int = 0,
        confirm_env: AnyEnv | None = None,
        sequential: bool = False,
        give_up_at: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(eval_env, epsilon, eval_freq=1, **kwargs)  # `_on_step` decides when
        self.score, self.start_at, self.every, self.games, self.epsilon, self.sequential = check_each(
            StopRule, score=score, start_at=start_at, every=every, games=games, epsilon=epsilon, sequential=sequential
        )
        (self.give_up_at,) = check_each(StopRule, give_up_at=give_up_at)
        if give_up_at is not None and not sequential:
            raise ValueError("give_up_at cuts short only sequential tests. Add sequential=True, or leave it out.")
        self.period = eval_freq
        self.confirm_env = None if confirm_env is None else for_evaluation(confirm_env)
        self.last_check = 0
        self.solved = False

    def state_dict(self) -> StateDict:
        """Return the results so far."""
        return {name: getattr(self, name) for name in _STATE}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on with the results of a snapshot."""
        vars(self).update({name: state[name] for name in _STATE})

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self.last_check = min(self.last_check, self.num_timesteps)  # `learn` may have restarted the count

    def _on_step(self) -> bool:
        if self.period > 0 and self.n_calls % self.period == 0:
            return self._check(in_turn=False)
        return self._check(self.sequential) if self._is_promising() else True

    def _on_training_end(self) -> None:
        has_best = self.best_mean_reward > -math.inf  # a sequential test that fails may log nothing
        if self.best_model_save_path is not None and (self.last_check < self.num_timesteps or not has_best):
            self._check(in_turn=False)  # the final model may be the best, or the first to be evaluated

    def _is_promising(self) -> bool:
        if self.num_timesteps - self.last_check < self.every:
            return False
        recent = self._training_scores()
        return (fmean(recent) if recent else -math.inf) >= self.start_at

    def _training_scores(self) -> list[float]:
        return [float(game["r"]) for game in self.model.ep_info_buffer or ()][-_RECENT_GAMES:]

    def _check(self, in_turn: bool) -> bool:
        """Run one of the two tests, which set `solved`. Like this method, they return whether training may go on."""
        self.last_check = self.num_timesteps
        goes_on = self._test_in_turn() if in_turn else self._evaluate_and_confirm()
        vars(self.model)["was_solved"] = self.solved  # for its zip
        return goes_on and not self.solved

    def _test_in_turn(self) -> bool:
        env, games, solved = self.confirm_env or self.eval_env, list[Game](), None
        size, most = self.n_eval_episodes, max(self.games, self.n_eval_episodes)
        while solved is None:
            wanted = min(env.num_envs, most - len(games))
            played = self.play(env, wanted, self.give_up_at or math.inf)
            if len(played) < wanted:  # the games that did end are the better ones, so none is logged
                self.solved = False
                return True
            games += played
            solved = verdict([game.score for game in games], self._training_scores(), self.score, most)
            if solved and len(games) < size:  # the best model and the log must not miss a success
                solved = None
        self.solved = solved
        goes_on = [self.record(games[end - size : end]) for end in range(size, len(games) + 1, size)]
        self._tell(fmean(game.score for game in games), f"{len(games)} games")
        return all(goes_on)

    def _evaluate_and_confirm(self) -> bool:
        self.solved = False
        goes_on = self.evaluate(self.eval_env)
        if self.last_mean_reward < self.score:
            return goes_on
        means: list[float] = []
        while len(means) * self.n_eval_episodes < self.games and (not means or fmean(means) >= self.score):
            self.evaluate(self.confirm_env or self.eval_env)
            means.append(self.last_mean_reward)
        self.solved = fmean(means) >= self.score
        self._tell(fmean(means), f"{len(means) * self.n_eval_episodes} more games")
        return goes_on

    def _tell(self, mean: float, games: str) -> None:
        if self.verbose >= 1:
            print(f"{'Solved' if self.solved else 'Not solved yet'}: {mean:.2f} over {games}")
