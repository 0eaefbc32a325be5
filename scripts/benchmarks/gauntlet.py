"""What "auto" alone scores on the kinds of problem that users bring, beside a simple rule and untuned PPO."""

import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, redirect_stdout
from functools import partial
from io import StringIO
from multiprocessing import get_context
from types import SimpleNamespace
from typing import Any

import click
import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from benchmarks.deadline import Deadline
from benchmarks.learning import timed_learning
from benchmarks.ledger import kept
from benchmarks.options import jobs_option, length_option, scaled, seeds_option
from benchmarks.problems.catalogue import PROBLEMS, Problem
from benchmarks.tables import Row, print_table
from sb3_ndqn import NDQN
from sb3_ndqn.envs import SelfPlayEnv, TeamVecEnv, pass_masks

TEST_SEED = 10_000
PPO_ENVS = 8
LEVEL = 0.02  # a score is level with another if it falls short by at most this share of that one's size
Act = Callable[[Any, VecEnv], np.ndarray]


class KeepsMask(gym.ObservationWrapper):
    """Gives MaskablePPO the mask of the latest observation."""

    def observation(self, observation: Any) -> Any:
        self.mask = observation["action_mask"] > 0
        return observation


def vector_env(problem: Problem, make: Callable[[], Any], count: int, seed: int, for_ppo: bool = False) -> VecEnv:
    def one() -> gym.Env:
        env = make()
        has_mask_key = (
            isinstance(env.observation_space, gym.spaces.Dict) and "action_mask" in env.observation_space.spaces
        )
        return ActionMasker(KeepsMask(env), lambda inner: inner.mask) if for_ppo and has_mask_key else env  # type: ignore[attr-defined]

    env = TeamVecEnv(make()) if problem.kind == "teams" else make_vec_env(one, count)
    env.seed(seed)
    return env


def scores(problem: Problem, act: Act, games: int, for_ppo: bool = False) -> Row:
    """Return the mean scores of whole games. All players get the same games."""

    def mean_in(make: Callable[[], Any]) -> float:
        with closing(pass_masks(vector_env(problem, make, min(games, 20), TEST_SEED, for_ppo))) as env:
            player: Any = SimpleNamespace(predict=lambda obs, **_: (act(obs, env), None))
            return float(np.mean(evaluate_policy(player, env, games)[0]))

    easier = {} if problem.make_easier_test is None else {"easier score": mean_in(problem.make_easier_test)}
    return {"score": mean_in(problem.make_test or problem.make)} | easier


def run_rule(name: str, games: int) -> Row:
    def act(obs: Any, env: VecEnv) -> np.ndarray:
        rows = (
            [dict(zip(obs, row, strict=True)) for row in zip(*obs.values(), strict=True)]
            if isinstance(obs, dict)
            else obs
        )
        return np.array([PROBLEMS[name].rule(row) for row in rows])

    np.random.seed(0)
    return scores(PROBLEMS[name], act, games)


def run_auto(name: str, seed: int, steps: int, games: int) -> Row:
    problem = PROBLEMS[name]
    with redirect_stdout(StringIO()):
        NDQN("auto", problem.make(), device="cpu").learn(200)  # which compiles what this problem needs
        model = NDQN("auto", problem.make(), seed=seed, device="cpu")
        cost = timed_learning(model, steps)
    return cost | scores(problem, lambda obs, _: model.predict(obs, deterministic=True)[0], games)


def run_ppo(name: str, seed: int, seconds: float, games: int) -> Row:
    """PPO has its defaults, on normalised envs, with masks where there are any. In a game, it meets random moves."""
    problem = PROBLEMS[name]
    make = (lambda: SelfPlayEnv(problem.make(), opponent="random")) if problem.kind == "games" else problem.make
    env = vector_env(problem, make, PPO_ENVS, seed, for_ppo=True)
    space: Any = env.observation_space
    if is_dict := isinstance(space, gym.spaces.Dict):
        keys = [key for key, part in space.items() if key != "action_mask" and np.dtype(part.dtype).kind == "f"]
        normalized = VecNormalize(env, norm_obs=bool(keys), norm_obs_keys=keys or None)
    else:
        normalized = VecNormalize(env, norm_obs=space.dtype.kind == "f")
    has_masks = is_masking_supported(env)
    algorithm: Any = MaskablePPO if has_masks else PPO
    model = algorithm("MultiInputPolicy" if is_dict else "MlpPolicy", normalized, seed=seed, device="cpu")

    def act(obs: Any, test: VecEnv) -> np.ndarray:
        masks = {"action_masks": get_action_masks(test)} if has_masks else {}
        return model.predict(normalized.normalize_obs(obs), deterministic=True, **masks)[0]

    return timed_learning(model, 10**9, Deadline(seconds, cpu=True)) | scores(problem, act, games, for_ppo=True)


def compared(name: str, seeds: list[int], length: float, ppo_seeds: int) -> Row:
    """Return a problem's row of the table, with the medians over the seeds."""
    th.set_num_threads(1)
    problem = PROBLEMS[name]
    games, steps = scaled(problem.games, length), scaled(problem.steps, length)
    ours = [kept(run_auto, name=name, seed=seed, steps=steps, games=games) for seed in seeds]
    seconds = round(statistics.median(run["CPU seconds"] for run in ours))
    row: Row = {"problem": name, "kind": problem.kind, "set aside": "yes" * problem.is_set_aside, "steps": steps}
    row |= {"CPU seconds": seconds, "seeds": "; ".join(f"{run['score']:.5g}" for run in ours), "auto": _median(ours)}
    row["rule"] = kept(run_rule, False, name=name, games=games)["score"]
    if ppo_seeds:
        case = {"name": name, "seconds": seconds, "games": games}
        rivals = [kept(run_ppo, False, **case, seed=seed) for seed in seeds[:ppo_seeds]]
        row["PPO"] = _median(rivals)
    return row | ({"auto against random": _median(ours, "easier score")} if problem.make_easier_test else {})


def _median(runs: list[Row], key: str = "score") -> float:
    return statistics.median(run[key] for run in runs)


@click.command()
@click.option(
    "--problem", "names", type=click.Choice(list(PROBLEMS)), multiple=True, help="By default all that are open."
)
@click.option("--set-aside", is_flag=True, help="Also run the problems that no setting may be chosen by.")
@click.option("--ppo-seeds", default=3, help="On how many of the seeds PPO trains, for the CPU time that auto took.")
@seeds_option(201, 202, 203)
@length_option
@jobs_option(2)
def gauntlet(names: list[str], set_aside: bool, ppo_seeds: int, seeds: list[int], length: float, jobs: int) -> None:
    """What "auto" scores on many kinds of problem, beside a rule and PPO."""
    names = names or [name for name, problem in PROBLEMS.items() if set_aside or not problem.is_set_aside]
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        rows = list(pool.map(partial(compared, seeds=seeds, length=length, ppo_seeds=ppo_seeds), names))
    print_table(rows)
    for rival in ("rule", "PPO")[: 1 + bool(ppo_seeds)]:
        level = sum(row["auto"] >= row[rival] - LEVEL * abs(row[rival]) for row in rows)
        print(f'"auto" is level with or ahead of {rival} on {level} of {len(rows)} problems.')
