"""The process of one job: start or resume its Zoo run, then score the final model."""

import json
import os
import shutil
import sys
import threading
from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from rl_zoo3 import exp_manager, train, utils
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_ndqn
from sb3_ndqn.distributed.jobs.worker import CHECK_ONLY, TRY_LATER
from sb3_ndqn.distributed.jobs.zoo_arguments import ZooArguments, as_the_zoo_reads
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.persistence.snapshot_folder import FolderInUseError
from sb3_ndqn.use.scoring import ATARI_EPSILON, MAX_FRAMES, acting_for, play_games
from sb3_ndqn.zoo.manager import NDQNManager

_JOB_FILES = ("job.json", "output.log")
_FIRST_SCORING_SEED, _SCORING_ENVS = 10**9, 5


def main(folder: Path, algo: str, env_id: str, seed: int, episodes: int, arguments: list[str]) -> None:
    sb3_ndqn.register()
    trained = folder / "trained"  # another algorithm's zip is written in place, so it proves nothing
    if (folder / "snapshots" / "launch").exists():
        sb3_ndqn.resume(folder)
    elif not trained.exists():
        _train_afresh(folder, ["--algo", algo, "--env", env_id, "--seed", str(seed), *arguments], seed)
        trained.touch()
    flags = as_the_zoo_reads(arguments)
    result = _score(folder, algo, env_id, episodes, _FIRST_SCORING_SEED + seed * _SCORING_ENVS, flags)
    with atomic_write(folder / "result.json") as file:
        file.write(json.dumps(result).encode())


def _train_afresh(folder: Path, arguments: list[str], number: int) -> None:
    for path in folder.iterdir():
        if path.name not in _JOB_FILES:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    exp_manager.get_latest_run_id = lambda *_: number - 1  # type: ignore[assignment]
    NDQNManager.claims_folder = False
    sys.argv = ["rl_zoo3.train", *arguments, "-f", str(folder.parents[1])]
    train.train()
    # SB3 takes the end of an id such as Pole0.5-v0 for a suffix, finds a folder of that name, and adds _2 to it.
    for misnamed in folder.glob("*.*_2"):
        if Path(name := str(misnamed).removesuffix("_2")).is_dir():
            misnamed.rename(f"{name}.zip")


def _score(folder: Path, algo: str, env_id: str, episodes: int, seed: int, flags: Namespace) -> dict[str, object]:
    settings = folder / env_id.replace("/", "-")
    for package in flags.gym_packages:
        __import__(package)
    small: Any = {"buffer_size": 1} if algo in ("dqn", "qrdqn", "sac", "td3", "ddpg", "tqc", "crossq") else {}
    own: Any = {"trust": True} if algo == "ndqn" else {}  # the job wrote this file itself
    model = utils.ALGOS[algo].load(f"{settings}.zip", **small, **own)
    count, is_atari = min(episodes, _SCORING_ENVS), exp_manager.ExperimentManager.is_atari(env_id)
    if isinstance(model, sb3_ndqn.NDQN):
        env = model.parts.record.make_env(count, seed, None, {"steps": MAX_FRAMES})
    else:
        entry, _ = utils.get_saved_hyperparams(str(settings), test_mode=True)
        env_kwargs = entry.get("env_kwargs") or flags.env_kwargs
        env = utils.create_test_env(env_id, count, str(settings), seed, None, False, entry, env_kwargs, DummyVecEnv)
    set_random_seed(0)
    scores = [game.score for game in play_games(env, acting_for(model, ATARI_EPSILON * is_atari, 0), episodes)]
    games = load_results(str(folder))
    seconds = float(games["t"].max()) if len(games) else 0.0
    training = {"steps": model.num_timesteps, "solved": getattr(model, "_is_solved", False)}
    return {"mean": fmean(scores), "scores": scores, "seconds": seconds} | training


def check(jobs: list[tuple[str, str, list[str]]]) -> str | None:
    """Import what these jobs need, each an algorithm, an env and the Zoo's arguments. Returns the error as a line."""
    try:
        for algo, env_id, arguments in jobs:
            ZooArguments.parse(tuple(arguments)).entry(algo, env_id)
            if isinstance(entry_point := gym.spec(env_id).entry_point, str):
                load_env_creator(entry_point)  # an id can be registered without its package, as LunarLander's is
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())
    return None


def _end_with_the_worker(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:] == [CHECK_ONLY]:
        sys.exit(check(json.load(sys.stdin)))
    threading.Thread(target=_end_with_the_worker, args=(0,), daemon=True).start()
    path, algorithm, env_name, job_seed, games_to_score, *zoo_arguments = sys.argv[1:]
    try:
        main(Path(path), algorithm, env_name, int(job_seed), int(games_to_score), zoo_arguments)
    except FolderInUseError as error:  # on a shared disk, a lost node's job may hold on for a while
        print(error)
        sys.exit(TRY_LATER)
