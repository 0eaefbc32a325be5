"""The process of one job, which starts or resumes its Zoo run and then scores the final model."""

import json
import os
import pickle
import shutil
import sys
import threading
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from rl_zoo3 import exp_manager, train, utils
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_ndqn
from sb3_ndqn.distributed.jobs.jobs import Job
from sb3_ndqn.distributed.jobs.task import TRY_LATER
from sb3_ndqn.distributed.jobs.zoo_arguments import ZooArguments
from sb3_ndqn.envs.recipes.recipe import import_packages
from sb3_ndqn.persistence.atomic import atomic_write
from sb3_ndqn.persistence.snapshot_folder import FolderInUseError
from sb3_ndqn.use.scoring import ATARI_EPSILON, MAX_FRAMES, acting_for, play_games
from sb3_ndqn.zoo.manager import NDQNManager

_FIRST_SCORING_SEED, _SCORING_ENVS = 10**9, 5


def run(job: Job, scratch: Path) -> None:
    sb3_ndqn.register()
    trained = job.folder / "trained"  # another algorithm's zip is written in place, so it proves nothing
    if (job.folder / "snapshots" / "launch").exists():
        sb3_ndqn.resume(job.folder)
    elif not trained.exists():
        _train_afresh(job, scratch)
        trained.touch()
    result = _score(job)
    with atomic_write(job.folder / "result.json") as file:
        file.write(json.dumps(result).encode())


def import_all(jobs: list[Job], cwd: str) -> None:
    """Import all that the jobs need, as the check of a node."""
    os.chdir(cwd if os.path.isdir(cwd) else os.curdir)
    sys.path.insert(0, os.getcwd())
    with TemporaryDirectory() as scratch:
        for job in jobs:
            ZooArguments.parse(_zoo_words(job, Path(scratch))).entry(job.algo, job.env)
            if isinstance(entry_point := gym.spec(job.env).entry_point, str):
                load_env_creator(entry_point)  # an id can be registered without its package, as LunarLander's is


def _zoo_words(job: Job, scratch: Path) -> tuple[str, ...]:
    if job.config is None:
        return job.arguments
    suffix, content = job.config
    (path := scratch / f"config{suffix}").write_bytes(content)
    return (*job.arguments, "-conf", str(path))


def _train_afresh(job: Job, scratch: Path) -> None:
    for path in job.folder.iterdir():
        if path.name not in ("job.json", "output.log"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    exp_manager.get_latest_run_id = lambda *_: job.seed - 1  # type: ignore[assignment]
    NDQNManager.claims_folder = False
    sys.argv = ["rl_zoo3.train", *_zoo_words(job, scratch), "--algo", job.algo, "--env", job.env, "-f", str(job.root)]
    sys.argv += ["--seed", str(job.seed), "--num-threads", os.environ["OMP_NUM_THREADS"]]
    train.train()
    # SB3 takes the end of an id such as Pole0.5-v0 for a suffix, finds a folder of that name, and adds _2 to it.
    for misnamed in job.folder.glob("*.*_2"):
        if Path(name := str(misnamed).removesuffix("_2")).is_dir():
            misnamed.rename(f"{name}.zip")


def _score(job: Job) -> dict[str, object]:
    settings = str(job.folder / job.env.replace("/", "-"))
    seed = _FIRST_SCORING_SEED + job.seed * _SCORING_ENVS
    n_envs = min(job.episodes, _SCORING_ENVS)
    zoo = ZooArguments.parse(job.arguments)
    import_packages({"env_id": job.env, "gym_packages": zoo.packages})
    model: Any
    if job.algo == "ndqn":
        model = sb3_ndqn.NDQN.load(f"{settings}.zip", trust=True)  # the job wrote this file itself
        env = model.training_run.record.make_env(n_envs, seed, None, {"steps": MAX_FRAMES})
    else:
        model = utils.ALGOS[job.algo].load(f"{settings}.zip", custom_objects={"buffer_size": 1})
        entry, _ = utils.get_saved_hyperparams(settings, test_mode=True)
        env_kwargs = entry.get("env_kwargs") or zoo.env_kwargs
        env = utils.create_test_env(job.env, n_envs, settings, seed, None, False, entry, env_kwargs, DummyVecEnv)
    set_random_seed(0)
    act = acting_for(model, ATARI_EPSILON * exp_manager.ExperimentManager.is_atari(job.env), 0)
    scores = [game.score for game in play_games(env, act, job.episodes)]
    seconds = float(max(load_results(str(job.folder))["t"], default=0))
    training = {"seconds": seconds, "steps": model.num_timesteps, "solved": getattr(model, "was_solved", False)}
    return {"mean": fmean(scores), "scores": scores} | training


def _end_with_the_worker() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    scratch_folder, root = map(Path, sys.argv[1:])
    given = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_worker, daemon=True).start()
    try:
        run(given._replace(root=root), scratch_folder)
    except FolderInUseError as error:  # on a shared disk, a lost node's job may hold on for a while
        print(error)
        sys.exit(TRY_LATER)
