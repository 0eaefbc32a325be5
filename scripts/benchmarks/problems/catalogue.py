"""The list of the gauntlet's problems."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium as gym

from benchmarks.problems import business, published
from benchmarks.problems.lines import Search
from sb3_ndqn.envs import SelfPlayEnv


class Problem(NamedTuple):
    kind: str
    make: Callable[[], Any]  # the env or game, as a user would give it to NDQN
    rule: Callable[[Any], Any]  # from one observation to an action
    steps: int
    games: int  # that score a player
    is_set_aside: bool = False  # so that no setting is chosen by its scores
    make_test: Callable[[], Any] | None = None  # if the score is not the return of the training env
    make_easier_test: Callable[[], Any] | None = None  # for a second score


def _game(name: str) -> Any:
    return import_module("pettingzoo").make("aec", f"classic/{name}-v3")


def _wins_against(name: str, depth: int) -> gym.Env:
    """A game pays 1 for a win, so the score is the share of wins. Depth 0 is random play."""
    env = SelfPlayEnv(_game(name), opponent=Search(depth, seed=1) if depth else "random")
    return gym.wrappers.TransformReward(env, lambda reward: max(float(reward), 0))


def _two_players(name: str, steps: int, is_set_aside: bool = False) -> Problem:
    tests = partial(_wins_against, name, 2), partial(_wins_against, name, 0)
    return Problem("games", partial(_game, name), Search(2), steps, 400, is_set_aside, *tests)


def _job_shop(instance: str, is_set_aside: bool = False) -> Problem:
    make = partial(published.JobShop, instance)
    test = partial(make, scores_makespan=True)
    return Problem("items", make, published.most_work_left, 60_000, 1, is_set_aside, test)


def _gym(kind: str, env_id: str, *rest: Any, **more: Any) -> Problem:
    return Problem(kind, partial(gym.make, env_id), *rest, **more)


PROBLEMS = {
    "ordering": Problem("branches", business.Ordering, business.order_up_to_a_level, 80_000, 100),
    "pendulum": _gym("branches", "Pendulum-v1", published.swing_up, 40_000, 100),
    "continuous-lander": _gym(
        "branches", "LunarLanderContinuous-v3", partial(published.land, continuous=True), 200_000, 50, True
    ),
    "knapsack": Problem("items", business.Knapsack, business.best_value_per_weight, 50_000, 300),
    "job-shop": _job_shop("ta01"),
    "larger-job-shop": _job_shop("ta21", is_set_aside=True),
    "highway": _gym("items", "highway_env:highway-fast-v0", published.drive_slowly, 3000, 20, is_set_aside=True),
    "connect-four": _two_players("connect_four", 300_000),
    "tic-tac-toe": _two_players("tictactoe", 100_000, is_set_aside=True),
    "breakout": Problem("boards", partial(published.minatar, "breakout"), published.follow_the_ball, 200_000, 50),
    "space-invaders": Problem(
        "boards", partial(published.minatar, "space_invaders"), published.dodge_and_fire, 200_000, 50, True
    ),
    "2048": Problem("boards", published.twenty_forty_eight, published.keep_to_a_corner, 100_000, 50),
    "spread": Problem("teams", published.spread, published.go_to_a_free_landmark, 150_000, 300),
    "pursuit": Problem("teams", published.pursuit, published.chase_the_nearest, 100_000, 120, is_set_aside=True),
    "flappy-bird": Problem(
        "horizons",
        published.flappy_bird,
        published.flap_when_low,
        300_000,
        20,
        False,
        partial(published.flappy_bird, True),
    ),
    "lander": _gym("horizons", "LunarLander-v3", published.land, 200_000, 50),
    "inventory": Problem("horizons", business.Inventory, business.cover_three_weeks, 50_000, 100),
    "higher-lower": Problem("horizons", published.higher_lower, published.guess_towards_the_middle, 30_000, 200),
}
