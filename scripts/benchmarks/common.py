"""What the benchmarks share: reporting, Zoo runs, and SB3's standard Atari env."""

import json
import math
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch as th
from pytablewriter import MarkdownTableWriter
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_ndqn import NDQN
from sb3_ndqn.envs import NativeAtariVecEnv, PlainSpaces
from sb3_ndqn.envs.masks import attach_masks
from sb3_ndqn.learning.precision import has_fast_bf16
from sb3_ndqn.replay.buffer import CompressedReplayBuffer
from sb3_ndqn.use.scoring import ATARI_EPSILON, acting_for, play_games

gym.register_envs(ale_py)

RESULTS = Path("benchmark-results")
PONG = "PongNoFrameskip-v4"
EXTRAS_OFF: dict[str, Any] = {"n_steps": 1, "double": False, "dueling": False}
# The Zoo's DQN settings for Atari, with the warm-up and the decay of epsilon already over.
ATARI_UNDER_WAY: dict[str, Any] = {
    "policy": "CnnPolicy",
    "buffer_size": 100_000,
    "learning_rate": 1e-4,
    "batch_size": 32,
    "learning_starts": 100,
    "target_update_interval": 1000,
    "train_freq": 4,
    "exploration_initial_eps": 0.01,
    "exploration_final_eps": 0.01,
}


def hardware() -> dict[str, Any]:
    return {
        "cpu": th.cpu.get_capabilities()["cpu_name"],
        "threads": th.get_num_threads(),
        "bf16": has_fast_bf16(th.device("cpu")),
        "gpu": th.cuda.get_device_name() if th.cuda.is_available() else None,
        **{package: version(package) for package in ("torch", "stable-baselines3", "ale-py")},
    }


def report(name: str, rows: list[dict[str, Any]], **details: Any) -> None:
    """Print `rows` as a table, and write them with the `details` to a JSON file."""
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{name}.json"
    path.write_text(json.dumps({"hardware": hardware(), "rows": rows, **details}, indent=1))
    print(MarkdownTableWriter(headers=list(rows[0]), value_matrix=rows, margin=1).dumps(), hardware(), path, sep="\n")


def kept(name: str, measure: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """Each part takes a while, so one that is in the results folder is kept. Delete it to measure it again."""
    path = RESULTS / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(*arguments)))
    return json.loads(path.read_text())


def spread(values: Sequence[float], digits: int = 1) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    """Wall time per call."""
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if th.cuda.is_available():
        th.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def interleave(contenders: dict[str, Callable[[], Any]], rounds: int, repeats: int = 1) -> dict[str, list[float]]:
    """Seconds per call in each round. A first round warms up, and is not counted."""
    times = [{name: seconds(work, repeats) for name, work in contenders.items()} for _ in range(rounds + 1)]
    return {name: [round_[name] for round_ in times[1:]] for name in contenders}


def interleave_apart(builders: dict[str, Callable[[], Callable[[], Any]]], rounds: int) -> dict[str, list[float]]:
    """As `interleave`, but each contender is built and timed in a process of its own.

    NDQN stops the allocator from giving memory back, which would also speed up a peer in its process.
    """
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn, _build, (b,))) for name, b in builders.items()}
        return interleave({name: partial(_work_in, pool) for name, pool in pools.items()}, rounds)


_built: list[Callable[[], Any]] = []


def _build(builder: Callable[[], Callable[[], Any]]) -> None:
    _built.append(builder())


def _work_in(pool: ProcessPoolExecutor) -> None:
    pool.submit(_work).result()


def _work() -> None:
    seconds(_built[0])  # which waits for the GPU


def training(model: BaseAlgorithm, steps: int) -> Callable[[], Any]:
    return lambda: model.learn(steps, reset_num_timesteps=False)


def standard_atari(env_id: str, n_envs: int = 1, seed: int = 0, **wrapper_kwargs: Any) -> VecEnv:
    return VecFrameStack(make_atari_env(env_id, n_envs, seed, wrapper_kwargs=wrapper_kwargs), 4)


def atari_model(env: VecEnv, **overrides: Any) -> NDQN:
    return NDQN(env=env, **ATARI_UNDER_WAY | overrides)


def baseline_rate() -> float:
    """Steps per second of SB3's DQN on Pong: the yardstick that makes times on different machines comparable."""
    return 200 / statistics.median(interleave_apart({"dqn": _baseline_training}, rounds=4)["dqn"])


def _baseline_training() -> Callable[[], Any]:
    return training(DQN(env=standard_atari(PONG), device="cpu", **ATARI_UNDER_WAY), 200)


def atari_scores(model: DQN | NDQN, env_id: str, games: int, epsilon: float, sticky: float = 0.0) -> list[float]:
    """Raw scores of whole games under SB3's wrappers, with no-op starts. Each env plays a fixed number of games."""
    n_envs = next(count for count in range(10, 0, -1) if games % count == 0)
    env = standard_atari(env_id, n_envs, seed=10_000, action_repeat_probability=sticky)
    model.exploration_rate = epsilon
    np.random.seed(0)
    scores: Any = evaluate_policy(model, env, games, deterministic=False, return_episode_rewards=True)[0]
    return scores


def game_scores(model: NDQN, env_id: str, games: int) -> list[float]:
    """The same at epsilon 0.001, on the quicker native env, with the sticky actions that `env_id` has."""
    env = NativeAtariVecEnv(env_id, min(games, 10), seed=10_000, frame_stack=4)
    return [game.score for game in play_games(env, acting_for(model, ATARI_EPSILON, 0), games)]


def compile_kernels(tree: Path | None = None) -> None:
    """Those of native Atari and its networks, so that no timed run pays for it."""
    with TemporaryDirectory() as folder:
        zoo_train(Path(folder), "ndqn", PONG, 0, "-n", "4200", "-params", "stop_when_solved:None", cwd=tree)


def zoo_train(
    folder: Path, algo: str, env_id: str, seed: int, *arguments: str, cwd: Path | None = None
) -> tuple[Path, float]:
    """Run the Zoo's command in a new process. Returns the run's folder and its wall seconds."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "rl_zoo3.train", "--algo", algo, "--env", env_id, "--seed", str(seed)]
    with (folder / "output.txt").open("w") as output:
        wall = seconds(
            partial(subprocess.run, [*command, "-f", str(folder), *arguments], stdout=output, cwd=cwd, check=True)
        )
    return max((folder / algo).glob("*_*"), key=lambda run: run.stat().st_mtime), wall


def final_model(run: Path, env_id: str) -> NDQN:
    """What the Zoo saved in a run's folder at its end."""
    return NDQN.load(run / f"{env_id.replace('/', '-')}.zip")


def timed_learning(model: BaseAlgorithm, steps: int, limit: float = math.inf) -> dict[str, Any]:
    """Train, and stop after `limit` seconds of CPU time. On one thread, that is the wall time of an idle machine."""
    start, wall = time.process_time(), time.perf_counter()
    model.learn(steps, None if limit == math.inf else ConvertCallback(lambda *_: time.process_time() - start < limit))
    cpu, wall = time.process_time() - start, time.perf_counter() - wall
    return {"steps": model.num_timesteps, "CPU seconds": round(cpu), "wall seconds": round(wall)}


def mean_score(model: BaseAlgorithm, make_env: Callable[[], gym.Env], games: int) -> float:
    """Of whole games with the best action at each step, from the seeds 10,000 and up."""
    env = make_vec_env(make_env, games, seed=10_000, wrapper_class=PlainSpaces)
    attach_masks(env)
    return statistics.fmean(game.score for game in play_games(env, acting_for(model, 0, 0), games))


def fill_replay(buffer: CompressedReplayBuffer, play: list[tuple[Any, ...]], transitions: int) -> None:
    """Add recorded play over and over. Frames compress only against near neighbours, so repeats save nothing."""
    for step in range(transitions // buffer.n_envs):
        buffer.add_unchecked(*play[step % len(play)])


def record_play(env_id: str, steps: int, n_envs: int = 1) -> tuple[VecEnv, list[tuple[Any, ...]]]:
    """Random play on 84x84 stacks, as arguments for a replay's `add`."""
    env = NativeAtariVecEnv(env_id, n_envs, seed=0, frame_stack=4)
    rng, obs, play = np.random.default_rng(0), env.reset(), []
    for _ in range(steps // n_envs):
        actions = rng.integers(env.action_space.n, size=n_envs)  # type: ignore[attr-defined]
        new_obs: Any
        new_obs, rewards, dones, infos = env.step(actions)
        final = np.stack([i.get("terminal_observation", o) for i, o in zip(infos, new_obs, strict=True)])
        play.append((obs, final if dones.any() else new_obs, actions, rewards, dones, infos))
        obs = new_obs
    return env, play
